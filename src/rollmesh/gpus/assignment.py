"""Which of this machine's GPUs go to vLLM and which to verl, and when, worked out without loading CUDA."""

import fcntl
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count, islice, takewhile

from rollmesh.config import Config
from rollmesh.errors import UsageError
from rollmesh.run.folder import RunFolder

_TURN = "gpus"


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, each as CUDA_VISIBLE_DEVICES names it."""
    if not (tool := shutil.which("nvidia-smi")):
        return []
    listing = subprocess.run([tool, "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    present = [str(index) for index in range(len(listing.stdout.split()))] if listing.returncode == 0 else []
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    # CUDA ignores everything from the first name that it does not know.
    names = (name.strip() for name in chosen.split(","))
    return list(takewhile(lambda name: name in present or name.startswith(("GPU-", "MIG-")), names))


def vllm_gpus(config: Config) -> list[str]:
    """The GPUs of the servers that the gateway starts, replica by replica. Empty if they run on the CPU."""
    return _pick(_vllm_indexes(config), "inference.vllm", listed=config.inference.vllm.gpus is not None)


def verl_gpus(config: Config) -> list[str]:
    """The GPUs of a local Ray's workers. Empty if they run on the CPU."""
    verl, taken = config.learner.verl, _vllm_indexes(config)
    shared = dict.fromkeys(taken if config.colocated else ())
    default = islice(chain(shared, (index for index in count() if index not in taken)), verl.workers)
    return _pick(verl.gpus or list(default), "learner.verl", listed=verl.gpus is not None)


@contextmanager
def learners_turn(config: Config) -> Iterator[None]:
    """Show a gateway that starts meanwhile that the GPUs are taken. The lock goes with the process."""
    with open(config.run.dir / f"{_TURN}.lock", "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def is_learners_turn(config: Config) -> bool:
    return config.colocated and RunFolder(config.run.dir).in_use(_TURN)


def _vllm_indexes(config: Config) -> list[int]:
    vllm = config.inference.vllm
    if config.inference.engine != "vllm" or vllm.servers:
        return []
    return vllm.gpus or list(range(vllm.replicas * vllm.tensor_parallel))


def _pick(indexes: list[int], section: str, *, listed: bool) -> list[str]:
    visible = visible_gpus()
    if not indexes or not (visible or listed):
        return []
    if max(indexes) >= len(visible):
        raise UsageError(
            f"{section}: too few GPUs. It needs GPU {', '.join(map(str, indexes))} (counted from 0), "
            f"but {len(visible)} can be seen here. Use fewer, or choose others with {section}.gpus."
        )
    return [visible[index] for index in indexes]
