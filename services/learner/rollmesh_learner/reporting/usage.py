"""How long the engine sampled during each of the learner's phases. The report's idle time comes from this."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import grpc

from rollmesh.config import Config
from rollmesh.gpus.device_names import learner_devices
from rollmesh.run.folder import RunFolder
from rollmesh.run.usage import Usage
from rollmesh.v1.gateway_pb2 import GetEngineUsageRequest
from rollmesh.v1.gateway_pb2_grpc import GatewayServiceStub
from rollmesh_learner.reporting.progress import Progress

_PATIENCE_SECONDS = 2


class UsageMeter:
    """Reads the gateway's clock whenever the phase changes. A stretch with either reading missing is left out."""

    def __init__(self, usage: Usage, gateway: GatewayServiceStub, progress: Progress) -> None:
        self.usage = usage
        self._progress = progress
        self._gateway = gateway
        self._open: tuple[str, dict[str, float], float] | None = None
        """The phase under way, with the phases' seconds and the gateway's clock at its start."""

    async def enter(self, phase: str) -> None:
        try:
            reply = await self._gateway.GetEngineUsage(GetEngineUsageRequest(), timeout=_PATIENCE_SECONDS)
        except grpc.aio.AioRpcError:
            self._open = None
            return
        now, self.usage.engine_devices = dict(self._progress.seconds_so_far()), list(reply.devices)
        if self._open:
            ended, since, before = self._open
            # A restarted gateway counts from 0.
            sampled = reply.sampling_seconds - (before if before <= reply.sampling_seconds else 0)
            for name, seconds in now.items():
                self.usage.add(name, seconds - since.get(name, 0), sampled if name == ended else 0)
        self._open = phase, now, reply.sampling_seconds


@contextlib.asynccontextmanager
async def measuring_usage(config: Config, gateway: GatewayServiceStub, progress: Progress) -> AsyncIterator[None]:
    """Keep the run folder's record up to date, step by step. A resumed run adds to it."""
    folder = RunFolder(config.run.dir)
    meter = UsageMeter(Usage.read(folder), gateway, progress)

    def save() -> None:
        with contextlib.suppress(OSError):
            meter.usage.write(folder)

    async def follow() -> None:
        phase, step, first_step = progress.now.phase, progress.now.step, progress.now.step + 1
        async for now in progress.watch():
            if (now.phase, now.step) != (phase, step):
                await meter.enter(now.phase)
            if step < first_step <= now.step:  # Not sooner: an evaluation has no back end, whatever the config says.
                meter.usage.learner_devices = await asyncio.to_thread(learner_devices, config)
            if now.step != step:
                await asyncio.to_thread(save)
            phase, step = now.phase, now.step

    follower = asyncio.create_task(follow())
    try:
        yield
    finally:
        follower.cancel()
        await asyncio.wait([follower])
        await meter.enter("finished")
        save()
