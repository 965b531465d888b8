"""The demo's accuracy, time and memory: python -m benchmarks.demo [--kills N] [KEY=VALUE...].

Memory is the largest sum of the proportional set sizes of all its processes, sampled every two seconds. With --kills,
the supervisor gets SIGKILL that many times, evenly over the steps, and the run is resumed.
"""

import argparse
import contextlib
import json
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from rollmesh.config import load_config
from rollmesh.run.folder import RunFolder
from tests.support.project import ROLLMESH

DEMO = Path(__file__).parents[1] / "examples" / "calculator"


def memory_of(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def train(folder: RunFolder, overrides: list[str], kill_after_step: int | None) -> int:
    """Returns the peak memory."""
    peak = 0
    with subprocess.Popen([ROLLMESH, "train", str(DEMO), *overrides, "--resume"]) as process:
        while process.poll() is None:
            peak = max(peak, memory_of(process.pid))
            if kill_after_step and len(folder.lines("metrics.jsonl")) >= kill_after_step:
                process.kill()
            time.sleep(2)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--kills", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        overrides = [f"run.dir={scratch}/run", *options.overrides]
        config, started = load_config(DEMO, overrides), time.monotonic()
        folder, steps = RunFolder(config.run.dir), config.train.steps or 0
        kills = [steps * count // (options.kills + 1) for count in range(1, options.kills + 1)]
        peak = max(train(folder, overrides, step) for step in (*kills, None))
        seconds, metrics = time.monotonic() - started, folder.lines("metrics.jsonl")
        summary = json.loads((folder / "summary.json").read_text())
    updates = [line for line in metrics if line["updated"]]
    saving = sum(line["tokens_flat"] for line in updates) / sum(line["tokens_forwarded"] for line in updates)
    print(f"held out {summary['val']['held_out']}, {len(metrics)} steps, {seconds:.0f} s, {peak / 1e9:.1f} GB")
    typical = median(line["seconds"] for line in updates)
    print(f"{len(updates)} updates, median {typical:.1f} s, {saving:.1f}x fewer tokens")
    print("seconds by phase:", {phase: round(spent) for phase, spent in summary["seconds"].items()})


if __name__ == "__main__":
    main()
