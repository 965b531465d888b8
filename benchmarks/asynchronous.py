"""A SIMULATION of asynchronous against synchronous training: python -m benchmarks.asynchronous.

The services and Envoy are real. Each agent waits a long-tailed time, and each learner step a fixed one. So this
measures scheduling alone, as if the sampler and the learner had hardware of their own.
"""

import argparse
import asyncio
import random
import tempfile

from tests.support.project import Project
from tests.support.simulated import Agent, CountingBackend, mesh_of, train

MEDIAN_ROLLOUT_SECONDS, SIGMA = 0.4, 0.8
STEP_SECONDS = 1.0
TASKS_PER_STEP, GROUP_SIZE = 4, 4


async def agent(me: Agent) -> None:
    dice = random.Random(me.claims.seed)
    await me.chat()
    await asyncio.sleep(MEDIAN_ROLLOUT_SECONDS * dice.lognormvariate(0, SIGMA))
    await me.play()


async def measure(staleness: int, steps: int) -> tuple[float, int, int]:
    """Rollouts trained per second, the oldest sample's age, and the groups dropped."""
    shape = {"steps": steps, "tasks_per_step": TASKS_PER_STEP, "group_size": GROUP_SIZE, "max_staleness": staleness}
    with tempfile.TemporaryDirectory() as folder:
        project = Project(folder, grader=None, data={"train": "train.jsonl"}, train=shape, runner={"concurrency": 256})
        await train(mesh_of(project), agent, CountingBackend(STEP_SECONDS))
        lines = project.metrics()
    rate = sum(line["rollouts_trained"] for line in lines) / sum(line["seconds"] for line in lines)
    return rate, max(line["staleness"] for line in lines), sum(line["stale_groups"] for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    print("SIMULATION\nmax_staleness  rollouts/s  speed-up  oldest sample  groups dropped")
    results = {staleness: asyncio.run(measure(staleness, steps)) for staleness in (0, 1, 2, 4)}
    for staleness, (rate, oldest, dropped) in results.items():
        print(f"{staleness:>13}  {rate:>10.1f}  {rate / results[0][0]:>7.2f}x  {oldest:>13}  {dropped:>14}")


if __name__ == "__main__":
    main()
