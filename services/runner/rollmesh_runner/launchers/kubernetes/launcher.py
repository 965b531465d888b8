"""The Kubernetes launcher: a Job for each attempt."""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any

from rollmesh.config import Config
from rollmesh.errors import UsageError, describe
from rollmesh.json_types import Json
from rollmesh.rpc.client import Peer
from rollmesh.v1 import scheduler_pb2 as pb
from rollmesh.workspaces.hiding import never_copied, secret_paths
from rollmesh.workspaces.plan import Surroundings
from rollmesh_runner.launchers.base import AgentResult, AgentSpec, TimeLimit, agent_failure, infrastructure_failure
from rollmesh_runner.launchers.kubernetes import pod_status
from rollmesh_runner.launchers.kubernetes.api import NETWORK_ERRORS, KubernetesApi, KubernetesError, in_pod, open_api
from rollmesh_runner.launchers.kubernetes.job_watch import LOOK_SECONDS, JobWatch
from rollmesh_runner.launchers.kubernetes.manifests import ATTEMPT_ANNOTATION, OWNER_LABEL, Manifests, Workload
from rollmesh_runner.launchers.kubernetes.pod_workspace import joined
from rollmesh_runner.launchers.kubernetes.pods import Pods
from rollmesh_runner.launchers.kubernetes.preflight import check_reachable
from rollmesh_runner.workspace.executor_client import WorkspaceError
from rollmesh_runner.workspace.sandbox import Workspace

log = logging.getLogger(__name__)

_DELETE_SECONDS = 60
_TOO_LARGE = 413


class KubernetesLauncher:
    def __init__(
        self, config: Config, api: KubernetesApi, manifests: Manifests, selector: str, jobs: Sequence[Json]
    ) -> None:
        self._config = config
        self._api = api
        self._manifests = manifests
        self._pods = Pods(api, selector)
        # A workspace ends with its runner's connection.
        kept = [] if config.has_workspace else jobs
        self._adopted = [job["metadata"]["annotations"][ATTEMPT_ANNOTATION] for job in kept]
        self._left_out = never_copied(config, secret_paths(config)) if config.has_workspace else set()
        self._unclaimed = {job["metadata"]["name"] for job in jobs}
        # A pod whose Secrets come late waits ever longer between looks, so they must not queue behind many Jobs.
        self._creating = asyncio.Semaphore(4)
        self._watching: asyncio.Task[Any] | None = None

    @property
    def _handing_over(self) -> bool:
        """A runner stops by cancelling its watch. One in a pod comes back under its name, and goes on with its Jobs."""
        return bool(self._watching and self._watching.cancelling() and in_pod())

    def adopted(self) -> Sequence[str]:
        return self._adopted

    async def ping(self, to_gateway: bool) -> None:
        """Each pod has a sidecar of its own, which reports its own outages."""

    async def watch(self) -> None:
        self._watching = asyncio.current_task()
        await asyncio.gather(self._pods.watch(), self._remove_unclaimed())

    async def run(self, job: AgentSpec, time_limit: TimeLimit) -> AgentResult:
        try:
            workload = self._manifests.build(job)
        except UsageError as error:
            return AgentResult(agent_failure("bad_task", str(error)))
        self._unclaimed.discard(workload.name)
        try:
            with self._pods.following(workload.name):
                result = await self._run(workload, job.claims.attempt_id in self._adopted, time_limit)
        finally:
            if not self._handing_over:
                await self._delete(workload.name)
        if result.failure.fault == pb.FAULT_INFRASTRUCTURE:
            log.warning("%s failed (%s): %s", workload.name, result.failure.cause, result.failure.error)
        return result

    @contextlib.asynccontextmanager
    async def open(
        self, job: AgentSpec, surroundings: Surroundings, for_agent: bool, network: bool = False
    ) -> AsyncIterator[Workspace]:
        workload = self._manifests.build_workspace(job, surroundings, for_agent, network)
        agent_env, proxy_env = self._manifests.variables(job)
        try:
            with self._pods.following(workload.name):
                watch = await self._watched(workload, adopted=False)
                if failure := await watch.start() if isinstance(watch, JobWatch) else watch:
                    raise WorkspaceError(failure.error, failure)
                assert isinstance(watch, JobWatch)
                async with joined(self._config, self._api, watch, surroundings) as workspace:
                    env = {**workspace.env, **({} if network else proxy_env)}
                    yield replace(workspace, env=env, agent_env=agent_env, left_out=self._left_out)
        finally:
            await self._delete(workload.name)

    async def _run(self, workload: Workload, adopted: bool, time_limit: TimeLimit) -> AgentResult:
        watch = await self._watched(workload, adopted)
        return await watch.result(time_limit) if isinstance(watch, JobWatch) else AgentResult(watch)

    async def _watched(self, workload: Workload, adopted: bool) -> JobWatch | pb.Result:
        """Or else why the cluster has refused the Job."""
        deadline = time.monotonic() + self._config.runner.kubernetes.start_timeout
        while True:
            try:
                async with self._creating:
                    uid = await self._submit(workload, adopted)
                break
            except KubernetesError as error:
                failure = _refusal(error, adopted)
                if failure.cause != "quota" or time.monotonic() >= deadline:
                    return failure
                await asyncio.sleep(LOOK_SECONDS)
        return JobWatch(self._config, self._api, self._pods, workload, uid)

    async def _submit(self, workload: Workload, adopted: bool) -> str:
        """Make whatever is not there yet. Returns the Job's UID."""
        # An adopted Job that has gone is not made again: its agent may have run.
        job = None if adopted else await self._create("jobs", workload.job)
        uid: str = (job or await self._api.json("GET", f"jobs/{workload.name}"))["metadata"]["uid"]
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": workload.name, "uid": uid}
        for secret in workload.secrets:
            await self._create("secrets", secret | {"metadata": secret["metadata"] | {"ownerReferences": [owner]}})
        return uid

    async def _create(self, resource: str, manifest: Json) -> Json | None:
        try:
            return await self._api.json("POST", resource, manifest, fieldValidation="Strict")
        except KubernetesError as error:
            if error.reason != "AlreadyExists":
                raise
            return None

    async def _delete(self, name: str) -> None:
        """The cluster then removes the Job's pod and Secrets."""
        try:
            async with asyncio.timeout(_DELETE_SECONDS):
                await self._api.request("DELETE", f"jobs/{name}", propagationPolicy="Background")
        except (KubernetesError, TimeoutError) as error:
            if not (isinstance(error, KubernetesError) and error.code == 404):
                log.warning("%s is left to expire, as it could not be deleted: %s", name, describe(error))

    async def _remove_unclaimed(self) -> None:
        """The scheduler has given no lease for these Jobs of an earlier runner, so their attempts are over."""
        await asyncio.sleep(self._config.mesh.lease_seconds)
        await self.aclose()

    async def aclose(self) -> None:
        while self._unclaimed and not self._handing_over:
            await self._delete(self._unclaimed.pop())


def _refusal(error: KubernetesError, adopted: bool) -> pb.Result:
    if error.code == _TOO_LARGE or "too large" in str(error):
        return agent_failure("bad_task", f"agent.job_template: with this task the Job is too large ({error})")
    if error.code == 404 and adopted:
        return infrastructure_failure("pod_deleted", str(error))
    return pod_status.refusal(str(error))


@contextlib.asynccontextmanager
async def kubernetes_launcher(
    config: Config, scheduler: Peer, gateway: Peer, name: str
) -> AsyncIterator[KubernetesLauncher]:
    check_reachable("scheduler", scheduler)
    check_reachable("gateway", gateway)
    # The address tells apart two runs whose runners share a name and a namespace.
    owner = hashlib.sha256(f"{name} {scheduler.address}".encode()).hexdigest()[:16]
    selector, manifests = f"{OWNER_LABEL}={owner}", Manifests(config, scheduler, gateway, owner)
    async with open_api(config.runner.kubernetes) as api:
        try:
            await api.request_once("GET", "pods", labelSelector=selector, limit="1")
            jobs = (await api.json("GET", "jobs", labelSelector=selector))["items"]
        except (KubernetesError, *NETWORK_ERRORS) as error:
            raise UsageError(f"runner.kubernetes: cannot use namespace {api.namespace}: {describe(error)}") from None
        async with contextlib.aclosing(KubernetesLauncher(config, api, manifests, selector, jobs)) as launcher:
            yield launcher
