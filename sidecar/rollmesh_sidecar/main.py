"""The sidecar's process."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

from rollmesh.errors import UsageError
from rollmesh.rpc.client import connect
from rollmesh.rpc.server import Service, serve
from rollmesh.runtime.processes import describe_exit
from rollmesh.telemetry import spans
from rollmesh.v1 import sidecar_pb2
from rollmesh_sidecar.envoy.process import running_envoy
from rollmesh_sidecar.posts import Posts
from rollmesh_sidecar.relay import Relay
from rollmesh_sidecar.settings import SETTINGS_VARIABLE, SidecarSettings

_SERVICES = sidecar_pb2.DESCRIPTOR.services_by_name


@contextlib.asynccontextmanager
async def serving(settings: SidecarSettings) -> AsyncIterator[Relay]:
    """The Python half. Trust goes by listener: only what arrives on the trusted socket can count as a call."""
    async with connect(settings.scheduler) as scheduler:
        relay, posts = Relay(settings, scheduler), Posts(scheduler)
        trusted = [
            Service(spans.TRACE_SERVICE, relay, {"Export": None}),
            Service(_SERVICES["RelayService"], relay, {"Flush": None, "Ping": None}),
        ]
        from_agents = [
            Service(spans.TRACE_SERVICE, posts, {"Export": None}),
            Service(_SERVICES["SidecarService"], posts, {"ServeHttp": None}),
        ]
        sockets = settings.sockets
        async with serve(f"unix:{sockets.trusted}", trusted), serve(f"unix:{sockets.agents}", from_agents):
            yield relay


async def run() -> None:
    if not (text := os.environ.pop(SETTINGS_VARIABLE, "")):
        raise UsageError(f"{SETTINGS_VARIABLE} is not set. A runner starts the sidecar, and sets it.")
    settings = SidecarSettings.model_validate_json(text)
    async with serving(settings) as relay, running_envoy(settings) as envoy:
        try:
            raise RuntimeError(f"Envoy {describe_exit(await envoy.wait())}")
        except asyncio.CancelledError:
            # Envoy does not flush spans on SIGTERM.
            await asyncio.wait_for(relay.flush(), 20)
            raise
