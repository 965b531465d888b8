"""Finding the processes that a test has started."""

from contextlib import suppress
from pathlib import Path

import psutil


def descendants(mark, parent=None):
    """Those of a process, by default this one, whose command line has a mark."""
    found = []
    for process in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if mark in " ".join(process.cmdline()):
                found.append(process)
    return found


def is_receiving(process):
    """A worker has a stream's shared memory mapped from the start of a transfer to its end."""
    return "memfd:weights" in Path(f"/proc/{process.pid}/maps").read_text()


def receiving():
    """The vLLM workers that are in mid-transfer."""
    return [worker for worker in descendants("VLLM::") if is_receiving(worker)]


def survivors(processes):
    """Those that do not end. An orphan that nobody has reaped has ended."""
    _, left = psutil.wait_procs(processes, timeout=60)
    return [process for process in left if process.status() != psutil.STATUS_ZOMBIE]
