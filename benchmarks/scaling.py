"""Whether cost grows faster than the work, at ten times the usual size: python -m benchmarks.scaling.

Each row is the CPU for one unit of work at both sizes, so a ratio of 1 or less is growth that is at most linear.
`benchmarks.load` gives the same for the ledger's size.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks.figures import Pairs, show
from benchmarks.learner_tree import LEARNING_RATE, make_group, small_model, torch_backend
from benchmarks.mock.mesh import rollmesh
from rollmesh_learner.algorithm.prefix_tree import micro_batches
from rollmesh_learner.algorithm.types import Batch, Trajectory


async def mesh_rows(repeats: int) -> list[Pairs]:
    async with rollmesh("auto") as mesh:

        async def per_call(rollouts: int, turns: int) -> float:
            task = {"calls": turns, "history_turns": 0, "new_tokens": 200, "grows": True}
            return 1000 * await mesh.cpu_seconds([task] * rollouts, with_agents=False) / (rollouts * turns)

        await per_call(4, 2)
        batch = Pairs("The mesh, per call", "32 and 320 rollouts of 2 turns", "ms")
        length = Pairs("The mesh, per call", "8 and 80 turns of 400 tokens", "ms")
        for _ in range(repeats):
            batch.add(await per_call(32, 2), await per_call(320, 2))
            length.add(await per_call(8, 8), await per_call(8, 80))
    return [batch, length]


def operations(model: torch.nn.Module, group: list[Trajectory]) -> int:
    """The arithmetic of a forward and a backward pass over the tree, in which each token attends to its ancestors."""
    [tree], shape = micro_batches(group, sys.maxsize), model.config
    weights = model.num_parameters(exclude_embeddings=True) * len(tree)
    head = shape.vocab_size * shape.hidden_size * len(tree.targets)
    return 6 * (weights + head) + 14 * shape.hidden_size * shape.num_hidden_layers * int((tree.positions + 1).sum())


def learner_rows(repeats: int) -> list[Pairs]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        name = small_model(Path(folder))
        backend, model = torch_backend(name), transformers.AutoModelForCausalLM.from_pretrained(name)

        def costs(rollouts: int, turns: int) -> tuple[float, float]:
            group, start = make_group(rollouts, turns, turn_tokens=60, prompt_tokens=200), time.process_time()
            tokens = backend.train(Batch(group, 0, LEARNING_RATE)).tokens_forwarded
            spent = 1000 * (time.process_time() - start)
            return spent / tokens, spent / operations(model, group) * 1e9

        costs(2, 2)
        batch = Pairs("The learner, per token", "8 and 80 rollouts of 4 turns", "ms")
        length = Pairs("The learner, per token", "12 and 120 turns of 60 tokens", "ms")
        arithmetic = Pairs("The learner, per GFLOP", length.against, "ms")
        for _ in range(repeats):
            batch.add(costs(8, 4)[0], costs(80, 4)[0])
            usual, longer = costs(2, 12), costs(2, 120)
            length.add(usual[0], longer[0])
            arithmetic.add(usual[1], longer[1])
    return [batch, length, arithmetic]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    repeats = parser.parse_args().repeats
    show(asyncio.run(mesh_rows(repeats)) + learner_rows(repeats), "CPU of | Sizes | Usual | Ten times | Ratio")


if __name__ == "__main__":
    main()
