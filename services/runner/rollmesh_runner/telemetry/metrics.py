"""The runner's metrics, and those of the Envoy that its local agents share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from prometheus_client import Gauge, Histogram

from rollmesh.config import Config
from rollmesh.telemetry.metrics import SECONDS_BUCKETS, new_registry, page_of, serving_metrics
from rollmesh_sidecar.envoy.process import http_get

_REGISTRY = new_registry()
_SLOTS = Gauge("rollmesh_runner_slots", "The most attempts that the runner takes at once.", registry=_REGISTRY)
STAGE_SECONDS = Histogram(
    "rollmesh_stage_seconds", "How long agents and graders ran.", ["stage"], buckets=SECONDS_BUCKETS, registry=_REGISTRY
)


@contextlib.asynccontextmanager
async def runner_metrics(config: Config, envoy_admin: Path | None) -> AsyncIterator[None]:
    _SLOTS.set(config.runner.concurrency)
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(serving_metrics(config, "runner", partial(page_of, _REGISTRY)))
        if envoy_admin:
            await stack.enter_async_context(serving_metrics(config, "envoy", partial(_envoy_page, envoy_admin)))
        yield


async def _envoy_page(admin: Path) -> bytes:
    """Envoy's admin interface stays on its Unix socket, and only this page of it is passed on."""
    return await http_get(await asyncio.open_unix_connection(admin), "/stats/prometheus?usedonly")
