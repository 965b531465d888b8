"""Many attempts at once, and many in all, on the dummy engine: python -m benchmarks.load.

The scheduler, the gateway and the learner are processes as in any run. This process is the runner and the Python
sidecar, with real Envoy; its agents are coroutines that make a call and post a reward. It exits 1 if a rollout is
lost, or a service's memory grows by a tenth after the first quarter of the run.
"""

import argparse
import asyncio
import contextlib
import os
import sys
import tempfile
import time
from collections import defaultdict
from statistics import fmean

import psutil
import uvloop

from rollmesh import Client
from rollmesh.runtime.context import SERVICES
from rollmesh.runtime.processes import running
from rollmesh.runtime.waiting import first_of
from tests.support.project import Project
from tests.support.simulated import SECRET, Agent, mesh_of, run_runner

GROUP_SIZE = 8


class Load:
    def __init__(self, project: Project, at_once: int) -> None:
        self._project = project
        self._all_running = asyncio.Barrier(at_once)
        self.memory: dict[str, list[float]] = defaultdict(list)
        self.cpu_seconds: list[float] = []

    async def agent(self, me: Agent) -> None:
        """No agent of a step goes on until all are running, so each step has them all at once."""
        if await self._all_running.wait() == 0:
            self._sample_memory()
        await me.play()

    def _sample_memory(self) -> None:
        own = psutil.Process()
        envoy = next(child for child in own.children(recursive=True) if child.name() == "envoy")
        processes = {name: self._project.service(name) for name in SERVICES} | {"runner, sidecar": own, "Envoy": envoy}
        for name, process in processes.items():
            self.memory[name].append(process.memory_info().rss / 1e6)
        self.cpu_seconds.append(sum(sum(process.cpu_times()[:2]) for process in processes.values()))

    async def run(self) -> None:
        mesh = mesh_of(self._project)
        addresses = [f"mesh.{name}={mesh.address(name)}" for name in SERVICES]
        env = self._project.env | {"ROLLMESH_SECRET": SECRET}
        async with contextlib.AsyncExitStack() as stack:
            rollmesh = [sys.executable, "-P", "-m", "rollmesh_cli"]
            commands = [[*rollmesh, name, str(self._project.folder), *addresses] for name in SERVICES]
            services = [await stack.enter_async_context(running(command, env=env)) for command in commands]
            await first_of(*(service.wait() for service in services), run_runner(mesh, self.agent))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--at-once", type=int, default=1000, help=f"a multiple of {GROUP_SIZE}")
    parser.add_argument("--total", type=int, default=20_000)
    options = parser.parse_args()
    steps = options.total // options.at_once
    shape = {"steps": steps, "tasks_per_step": options.at_once // GROUP_SIZE, "group_size": GROUP_SIZE}
    with tempfile.TemporaryDirectory() as folder:
        sections = {"train": shape, "runner": {"concurrency": options.at_once}, "data": {"train": "train.jsonl"}}
        project = Project(folder, train_tasks=1000, grader=None, **sections)
        load, started = Load(project, options.at_once), time.monotonic()
        uvloop.run(load.run())
        seconds = time.monotonic() - started
        with Client(project.run) as client:
            whole = sum(one.reward is not None and one.step is not None for one in client.rollouts())
            calls, retried = sum(1 for _ in client.tokens()), client.status().rollouts["retried"]
    print(f"{whole:,} of {options.total:,} rollouts scored and consumed, {calls:,} calls, {retried} retries")
    print(f"{options.at_once:,} at once, {whole / seconds:.0f} a second on {os.cpu_count()} cores")
    for step in (steps // 10, steps - 2):
        spent = 1000 * (load.cpu_seconds[step + 1] - load.cpu_seconds[step]) / options.at_once
        print(f"{spent:.1f} ms of CPU for a rollout, with {step * options.at_once:,} in the ledger")
    growth = {}
    for name, samples in load.memory.items():
        warm, last = fmean(samples[steps // 4 : steps // 4 + 2]), fmean(samples[-2:])
        growth[name] = last / warm - 1
        print(f"{name:<16} {warm:6.0f} MB after warm-up  {last:6.0f} MB at the end  {growth[name]:+.1%}")
    sys.exit(whole != options.total or calls != options.total or max(growth.values()) >= 0.1)


if __name__ == "__main__":
    main()
