"""The learner's peak memory for one step on a 32,000-token conversation that drifts on each of its last 100 turns."""

import argparse
import resource
import tempfile
from pathlib import Path

from benchmarks.learner_tree import LEARNING_RATE, make_group, small_model, timed, torch_backend
from rollmesh_learner.algorithm.types import Batch


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub name or folder; by default, a two-layer model with random weights")
    with tempfile.TemporaryDirectory() as folder:
        # Two layers would fit without checkpointing, which `auto` turns on for any real model at this length.
        backend = torch_backend(parser.parse_args().model or small_model(Path(folder)), gradient_checkpointing=True)
        group, before = make_group(1, turns=100, turn_tokens=60, prompt_tokens=26_000, drift=True), peak_gigabytes()
        seconds, tokens = timed(lambda: backend.train(Batch(group, 0, LEARNING_RATE)).tokens_forwarded)
    print(
        f"{tokens:,} tokens in {seconds:.0f} s. Peak memory: {peak_gigabytes():.1f} GB, {before:.1f} before the step."
    )


if __name__ == "__main__":
    main()
