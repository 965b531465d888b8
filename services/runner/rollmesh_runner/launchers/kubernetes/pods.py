"""The latest state of a runner's pods, from one watch."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from rollmesh.errors import describe
from rollmesh.json_types import Json
from rollmesh.runtime.waiting import Changes
from rollmesh_runner.launchers.kubernetes.api import NETWORK_ERRORS, KubernetesApi, KubernetesError
from rollmesh_runner.launchers.kubernetes.manifests import JOB_LABEL

log = logging.getLogger(__name__)


class Pods:
    """Each pod goes by its Job's name. One that is followed stays known after its deletion, marked as deleted."""

    def __init__(self, api: KubernetesApi, selector: str) -> None:
        self._api = api
        self._selector = selector
        self._pods: dict[str, Json] = {}
        self._followed: dict[str, Changes] = {}

    def get(self, job: str) -> Json:
        """Empty until the Job has a pod."""
        return self._pods.get(job, {})

    @contextlib.contextmanager
    def following(self, job: str) -> Iterator[None]:
        self._followed[job] = Changes()
        try:
            yield
        finally:
            del self._followed[job]
            self._pods.pop(job, None)

    async def until(self, job: str, condition: Callable[[Json], Any], seconds: float | None = None) -> bool:
        """Whether the condition came to hold in time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition(self.get(job)):
                    await self._followed[job].next().wait()
        return bool(condition(self.get(job)))

    async def watch(self) -> None:
        """Never returns. After any break it lists the pods again, so no change is lost."""
        while True:
            try:
                await self._follow(await self._list())
            except (KubernetesError, ValueError, *NETWORK_ERRORS) as error:
                log.warning("the watch on pods broke, and starts again: %s", describe(error))
                await asyncio.sleep(1)

    async def _list(self) -> str:
        listing = await self._api.json("GET", "pods", labelSelector=self._selector)
        present = {pod["metadata"]["uid"] for pod in listing["items"]}
        for pod in [pod for pod in self._pods.values() if pod["metadata"]["uid"] not in present]:
            self._note(pod, gone=True)
        for pod in listing["items"]:
            self._note(pod, gone=False)
        return str(listing["metadata"]["resourceVersion"])

    async def _follow(self, version: str) -> None:
        """Returns when the server no longer has the changes since `version`."""
        while True:
            async for event in self._api.events("pods", labelSelector=self._selector, resourceVersion=version):
                if event["type"] == "ERROR":
                    return
                version = event["object"]["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    self._note(event["object"], gone=event["type"] == "DELETED")

    def _note(self, pod: Json, gone: bool) -> None:
        metadata = pod["metadata"]
        job = metadata["labels"].get(JOB_LABEL, "")
        if self._pods.setdefault(job, pod)["metadata"]["uid"] != metadata["uid"]:
            return
        self._pods[job] = pod
        if gone:
            metadata.setdefault("deletionTimestamp", "unknown")
        if job in self._followed:
            self._followed[job].announce()
        elif gone:
            del self._pods[job]
