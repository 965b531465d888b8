"""Rollmesh's real processes around a mock engine, with the benchmark in the learner's place."""

import contextlib
import itertools
import sqlite3
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from benchmarks.mock.system import AGENT, System
from benchmarks.peers.environments import ROOT
from benchmarks.single_turn.calculator import MODEL
from rollmesh.rpc.client import connect, persist
from rollmesh.runtime.context import SERVICES
from rollmesh.runtime.processes import running
from rollmesh.v1 import gateway_pb2, scheduler_pb2
from rollmesh.v1.gateway_pb2_grpc import GatewayServiceStub
from rollmesh.v1.scheduler_pb2_grpc import SchedulerServiceStub
from rollmesh_learner.rollouts.client import RolloutClient
from tests.support.project import Project
from tests.support.simulated import SECRET, mesh_of


class Rollmesh(System):
    def __init__(self, pids: Sequence[int], rollouts: RolloutClient, folder: Path) -> None:
        super().__init__(pids)
        self._rollouts = rollouts
        self._folder = folder
        self._numbers = itertools.count()

    async def run(self, tasks: Sequence[dict]) -> None:
        groups = [self._rollouts.group("", "train", next(self._numbers), {"job": task}, 1, "") for task in tasks]
        await self._rollouts.submit(groups)
        waiting = {group.id for group in groups}
        while waiting:
            for group_id, (rollout,) in (await self._rollouts.wait(waiting)).items():
                assert rollout.state == scheduler_pb2.ROLLOUT_STATE_SUCCEEDED, rollout
                waiting.remove(group_id)

    def stored_bytes(self) -> int:
        """The ledger and the token store, with their indexes."""
        total = 0
        for file in self._folder.glob("*.db"):
            with contextlib.closing(sqlite3.connect(file)) as database:
                total += database.execute(
                    "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
                ).fetchone()[0]
        return total


@contextlib.asynccontextmanager
async def rollmesh(sandbox: str) -> AsyncIterator[Rollmesh]:
    async with contextlib.AsyncExitStack() as stack:
        project = Project(
            stack.enter_context(tempfile.TemporaryDirectory()),
            AGENT.read_text(),
            model={"name": MODEL},
            agent={"entry": "agent:Agent", "env": {"TASK": "{{ task.job }}"}},
            grader=None,
            runner={"sandbox": sandbox},
        )
        mesh = mesh_of(project)
        arguments = [str(project.folder), *(f"mesh.{name}={mesh.address(name)}" for name in SERVICES)]
        log = stack.enter_context((project.folder / "services.log").open("w"))
        env = project.env | {"ROLLMESH_SECRET": SECRET, "TOKENIZERS_PARALLELISM": "false"}
        pids = []
        for module in (["benchmarks.mock.gateway"], ["rollmesh_cli", "scheduler"], ["rollmesh_cli", "runner"]):
            service = running([sys.executable, "-m", *module, *arguments], env=env, cwd=ROOT, stderr=log)
            pids.append((await stack.enter_async_context(service)).pid)
        scheduler = await stack.enter_async_context(connect(mesh.peer("scheduler"), mesh.admin_token))
        gateway = GatewayServiceStub(await stack.enter_async_context(connect(mesh.peer("gateway"), mesh.admin_token)))
        await persist(lambda: gateway.UpdateWeights(gateway_pb2.UpdateWeightsRequest(policy={"id": "first"})))
        yield Rollmesh(pids, RolloutClient("benchmark", SchedulerServiceStub(scheduler), gateway), project.run)
