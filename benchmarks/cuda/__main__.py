"""`make test-cuda`: check the kernel, the learner and the engine on one GPU, measure them, and write one JSON file.

It needs only torch and transformers, and downloads nothing. With no GPU the same code runs at toy sizes.
"""

import argparse
import gc
import json
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.cuda import checks, counts, speed
from benchmarks.cuda.bench import Bench
from benchmarks.cuda.models import FAMILIES
from benchmarks.cuda.weights import check_group

PARTS = {
    "check/kernel": checks.kernel,
    **{f"check/{family}": partial(checks.family, name=family) for family in FAMILIES},
    "check/compiled": partial(checks.family, name="qwen3", compiled=True),
    "check/stepping-aside": checks.stepping_aside,
    "check/weights-between-gpus": lambda bench: check_group(bench.device),
    "count/work": counts.work,
    "measure/attention": speed.attention,
    "measure/micro-batches": speed.micro_batches,
    "measure/compiled": speed.compiled,
    "measure/long-conversation": speed.long_conversation,
    "measure/steps": speed.steps,
    "measure/weights": speed.weights,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="make test-cuda ARGS=", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"only those that begin so, of: {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("test-cuda.json"))
    arguments = parser.parse_args()
    if unknown := [start for start in arguments.parts if not any(name.startswith(start) for name in PARTS)]:
        parser.error(f"no part begins with {unknown[0]!r}. There are: {', '.join(PARTS)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    bench, parts = Bench.here(), {}
    print(json.dumps(bench.describe()), flush=True)
    for name, part in PARTS.items():
        if name.startswith(tuple(arguments.parts) or ""):
            parts[name] = run(part, bench)
            print(name, json.dumps(parts[name]), flush=True)
            arguments.out.write_text(json.dumps({"machine": bench.describe(), "parts": parts}, indent=1))
    failed = sum("failure" in result for result in parts.values())
    print(f"Wrote {arguments.out}\n{len(parts) - failed} passed, {failed} failed")
    return int(failed > 0)


def run(part, bench: Bench) -> dict:
    """A part that fails does not keep the others from running, since time on a GPU is dear."""
    started = time.monotonic()
    torch.manual_seed(0)
    try:
        # A CPU's compiler is too slow to wait for, so there the layers are only traced.
        with torch.compiler.set_stance(force_backend="aot_eager" if bench.toy else None):
            result = part(bench)
    except Exception as error:
        traceback.print_exc()
        result = {"failure": f"{type(error).__name__}: {error}"[:1000]}
    gc.collect()
    torch.cuda.empty_cache()
    return rounded({**result, "took_seconds": time.monotonic() - started})


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    return float(f"{value:.3g}") if isinstance(value, float) else value


if __name__ == "__main__":
    sys.exit(main())
