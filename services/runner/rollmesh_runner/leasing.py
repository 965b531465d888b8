"""Takes leases while there is room, keeps them alive, and stops the attempts that lose them."""

import asyncio
import functools
import logging
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

from rollmesh.rpc.client import persist
from rollmesh.runtime.outages import Outages
from rollmesh.runtime.waiting import Changes, first_of
from rollmesh.v1 import scheduler_pb2 as pb
from rollmesh.v1.scheduler_pb2_grpc import SchedulerServiceStub

log = logging.getLogger(__name__)
# Heartbeats also bring news of cancelled rollouts and of outages, so they are more frequent than leases need.
_LONGEST_HEARTBEAT_GAP = 1.0


class Leasing:
    def __init__(
        self,
        name: str,
        concurrency: int,
        scheduler: SchedulerServiceStub,
        run_attempt: Callable[[pb.Lease], Coroutine[Any, Any, None]],
        outages: Outages,
        session: str = "",
    ) -> None:
        self._outages = outages
        self._session = session
        self._name = name
        self._concurrency = concurrency
        self._scheduler = scheduler
        self._run_attempt = run_attempt
        self._running: dict[str, asyncio.Task[None]] = {}
        self._room = Changes()

    async def run(self, adopted: Sequence[str] = ()) -> None:
        request = pb.RegisterRunnerRequest(runner=self._name, adopted_attempt_ids=adopted)
        registered: pb.RegisterRunnerResponse = await persist(lambda: self._scheduler.RegisterRunner(request))
        await self.work(registered)

    async def work(self, registered: pb.RegisterRunnerResponse) -> None:
        """As `run`, for a runner that has registered itself."""
        self._start(registered.leases)
        try:
            await first_of(self._lease(), self._beat(min(registered.lease_seconds / 4, _LONGEST_HEARTBEAT_GAP)))
        finally:
            for task in self._running.values():
                task.cancel()
            await asyncio.gather(*self._running.values(), return_exceptions=True)

    async def _lease(self) -> None:
        while True:
            while len(self._running) >= self._concurrency:
                await self._room.next().wait()
            room = self._concurrency - len(self._running)
            request = pb.LeaseAttemptsRequest(runner=self._name, limit=room, session=self._session)
            self._start((await persist(functools.partial(self._scheduler.LeaseAttempts, request))).leases)

    async def _beat(self, gap: float) -> None:
        def heartbeat() -> Any:
            request = pb.HeartbeatRequest(runner=self._name, attempt_ids=self._running, session=self._session)
            return self._scheduler.Heartbeat(request)

        while True:
            for attempt_id in (await persist(heartbeat)).revoked_attempt_ids:
                if (task := self._running.get(attempt_id)) and not task.cancelling():
                    task.cancel()
            self._outages.answered("the scheduler", gap)
            await asyncio.sleep(gap)

    def _start(self, leases: Iterable[pb.Lease]) -> None:
        for lease in leases:
            task = self._running[lease.attempt_id] = asyncio.create_task(self._run_attempt(lease))
            task.add_done_callback(functools.partial(self._ended, lease.attempt_id))

    def _ended(self, attempt_id: str, task: asyncio.Task[None]) -> None:
        del self._running[attempt_id]
        self._room.announce()
        if not task.cancelled() and (error := task.exception()):
            log.error("attempt %s is abandoned until its lease runs out", attempt_id, exc_info=error)
