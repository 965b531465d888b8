"""How long a large workspace takes to start: python -m benchmarks.workspace_start [--files N] [--image NAME].

It is timed from the task to the end of a first command, which reads one of the files.
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path
from statistics import median

from rollmesh.config import load_config
from rollmesh.workspaces.plan import Script
from rollmesh_runner.launchers.local.sandbox.reach import Reach
from rollmesh_runner.launchers.local.workspace.opening import LocalWorkspaces
from rollmesh_runner.workspace.episode import prepared
from tests.runner.workspace.attempts import write_project


async def measure(folder: Path, count: int, image: str) -> list[float]:
    files = {f"tasks/a/repo/package{number // 50}/module{number}.py": "x = 1\n" * 500 for number in range(count)}
    config = load_config(write_project(folder / "project", files=files, workspace={"image": image}))
    workspaces, seconds = LocalWorkspaces(config, Reach()), []
    for _ in range(21):
        started = time.perf_counter()
        async with prepared(config, {"id": "a"}, workspaces.open) as episode:
            assert (await episode.workspace.run(Script(("cat", "package0/module0.py")))).went_well
            seconds.append(time.perf_counter() - started)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--image", default="host")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        first, *cached = (1000 * one for one in asyncio.run(measure(Path(folder), options.files, options.image)))
    print(f"first {first:,.0f} ms; cached, median {median(cached):.0f} ms ({min(cached):.0f} to {max(cached):.0f})")


if __name__ == "__main__":
    main()
