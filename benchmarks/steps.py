"""Seconds per training step of the whole mesh, beside TRL and a bare loop: python -m benchmarks.steps.

Both trainers stay loaded, and take steps in turns with all the cores. Only steps that update count, and not the first.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.demo import DEMO
from benchmarks.figures import Pairs, show
from benchmarks.peers import environments
from benchmarks.peers.worker import worker
from rollmesh import Client
from rollmesh.run.folder import RunFolder
from tests.support.project import ROLLMESH

SINGLE_TURN = environments.ROOT / "benchmarks/single_turn"

Step = Callable[[object], dict]


@contextlib.contextmanager
def mesh(project: Path) -> Iterator[Step]:
    """`rollmesh train`, paused after each step. The function gives that step's line of metrics.jsonl."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch, "run"))
        settings = [f"run.dir={folder.path}", "train.steps=1000", "run.checkpoint_every=1000", "eval.limit=1"]
        with subprocess.Popen([ROLLMESH, "train", project, *settings], stdout=subprocess.DEVNULL) as process:

            def wait_until(condition: Callable[[], object]) -> None:
                while not condition():
                    assert process.poll() is None, "the run has ended"
                    time.sleep(0.25)

            def step(_: object) -> dict:
                done = len(folder.lines("metrics.jsonl"))
                client.continue_()
                wait_until(lambda: client.status().phase != "paused")
                client.pause()
                wait_until(lambda: len(folder.lines("metrics.jsonl")) > done)
                wait_until(lambda: client.status().phase == "paused")
                return folder.lines("metrics.jsonl")[done]

            try:
                wait_until(lambda: (folder / "metrics.jsonl").exists() and folder.lines("metrics.jsonl"))
                with Client(folder.path) as client:
                    client.pause()
                    wait_until(lambda: client.status().phase == "paused")
                    yield step
            finally:
                process.kill()


def next_update(step: Step) -> float:
    while not (line := step("step"))["updated"]:
        pass
    return line["seconds"]


def compare(pairs: Pairs, project: Path, python: list[str], module: str, count: int) -> Pairs:
    with worker(python, module, str(DEMO / "train.jsonl")) as theirs, mesh(project) as ours:
        next_update(theirs)
        for _ in range(count):
            pairs.add(next_update(ours), next_update(theirs))
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl", type=int, default=3, help="pairs of steps beside TRL")
    parser.add_argument("--bare", type=int, default=5, help="pairs of steps beside the bare loop")
    options, results = parser.parse_args(), []
    if options.trl:
        pairs = Pairs("A single-turn step", "TRL", "s")
        results.append(compare(pairs, SINGLE_TURN, environments.trl(), "benchmarks.peers.trl_steps", options.trl))
    if options.bare:
        pairs = Pairs("The demo's step", "a bare loop", "s")
        results.append(compare(pairs, DEMO, [sys.executable], "benchmarks.peers.bare_loop", options.bare))
    show(results)


if __name__ == "__main__":
    main()
