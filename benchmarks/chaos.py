"""The long chaos run: python -m benchmarks.chaos [--kills 200] [--postgres]. It exits 1 if a promise was broken."""

import argparse
import contextlib
import sys
import tempfile

from tests.support.chaos import Chaos, violations
from tests.support.postgres import postgres


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--postgres", action="store_true", help="use PostgreSQL, and crash it too")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        postgres() if options.postgres else contextlib.nullcontext() as server,
    ):
        history = Chaos(folder, options.seed, server).run(options.kills)
    broken = violations(history)
    print("kills:", ", ".join(f"{count} {victim}" for victim, count in sorted(history.kills.items())))
    retried = sum(max(0, rollout.attempts - 1) for rollout in history.rollouts)
    print(f"{history.steps} steps, {len(history.rollouts)} rollouts, {retried} retries")
    print(f"{len(history.acknowledged)} results were seen as final before a kill")
    print("\n".join(broken) or "no violation")
    sys.exit(bool(broken))


if __name__ == "__main__":
    main()
