"""The processes below this one: what they use, and ending them. It uses the standard library alone."""

import contextlib
import os
import re
import resource
import signal
import time
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.32
# The kernel's counts take in the processes that watch over an attempt.
_MARGIN = 32
_IDS_USED_ONCE, _MOST_IDS = 300, 1 << 22
_MEGABYTE = 1 << 20
_PAGE = resource.getpagesize()


class Descendant(NamedTuple):
    pid: int
    parent: int
    session: int
    started: int
    threads: int
    resident_bytes: int
    is_busy: bool


class TreeLimits(NamedTuple):
    memory_megabytes: int | None = None
    max_processes: int | None = None

    def hold_this_process(self) -> None:
        """Have the kernel refuse a fork past the limit, as it does for any user but root."""
        if self.max_processes:
            most = self.max_processes + _MARGIN
            with contextlib.suppress(ValueError):  # the limit is lower already
                resource.setrlimit(resource.RLIMIT_NPROC, (most, most))

    def hold_this_namespace(self, proc: int) -> None:
        """Have it refuse root's too, by leaving the PID namespace few IDs. `proc` is the namespace's, and writable."""
        release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
        # Before that release the setting is the whole machine's.
        if self.max_processes and release >= (6, 14) and os.getpid() == 1:
            setting = os.open("sys/kernel/pid_max", os.O_WRONLY, dir_fd=proc)
            os.write(setting, b"%d" % min(self.max_processes + _MARGIN + _IDS_USED_ONCE, _MOST_IDS))
            os.close(setting)


class LimitWatch:
    """Looks often while the processes are busy, and ever less often while they only wait, as for a model."""

    def __init__(self, limits: TreeLimits) -> None:
        self._limits = limits
        self._seen: list[Descendant] = []
        self.pause = _SHORTEST_PAUSE
        """Seconds until the next look."""

    def look(self) -> tuple[str, str] | None:
        """The cause and its sentence, if the processes below this one are over a limit."""
        (megabytes, most_processes), found = self._limits, descendants()
        self.pause = min(2 * self.pause, _LONGEST_PAUSE) if found == self._seen else _SHORTEST_PAUSE
        self._seen = found
        if most_processes and sum(one.threads for one in found) > most_processes:
            return "too_many_processes", f"it had more than {most_processes:,} processes and threads"
        most = (megabytes or 0) * _MEGABYTE
        # Resident sizes count a shared page once for each process, but are far cheaper to read.
        if most and sum(one.resident_bytes for one in found) > most and sum(map(_own_share, found)) > most:
            return "out_of_memory", f"it used more than {megabytes:,} MB of memory"
        return None


def descendants() -> list[Descendant]:
    children = defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb", buffering=0) as stat:
            fields = stat.read(4096).rpartition(b")")[2].split()
            parent, session, started, threads, pages = (int(fields[place]) for place in (1, 3, 19, 17, 21))
            is_busy = fields[0] in b"RD"
            children[parent].append(Descendant(int(name), parent, session, started, threads, pages * _PAGE, is_busy))
    found = children.pop(os.getpid(), [])
    for one in found:
        found += children.pop(one.pid, [])
    return found


def end_descendants(spared: Collection[Descendant] = ()) -> None:
    """Return once they are all gone, but for those that are spared, their sessions, and what those have started."""
    # The first process of a PID namespace can signal all the others in one step, which no fork outruns.
    if os.getpid() == 1:
        _signal(-1, signal.SIGSTOP if spared else signal.SIGKILL)
    while doomed := _not_of({(one.pid, one.started) for one in spared}, descendants()):
        for pid in doomed:
            _signal(pid, signal.SIGKILL)
        time.sleep(0.001)
        reap()
    if os.getpid() == 1 and spared:
        _signal(-1, signal.SIGCONT)


def _not_of(spared: Collection[tuple[int, int]], found: list[Descendant]) -> list[int]:
    """Parents come before their children. A session counts only while a spared process holds its ID."""
    sessions, kept = {one.session for one in found if (one.pid, one.started) in spared}, set()
    for one in found:
        if one.session in sessions or one.parent in kept:
            kept.add(one.pid)
    return [one.pid for one in found if one.pid not in kept]


def reap() -> dict[int, int]:
    """The exit status of each child that has ended, or minus the signal that ended it."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def _own_share(process: Descendant) -> int:
    try:
        with open(f"/proc/{process.pid}/smaps_rollup", "rb") as sizes:
            return 1024 * sum(int(line.split()[1]) for line in sizes if line.startswith(b"Pss:"))
    except (FileNotFoundError, ProcessLookupError):
        return 0
    except OSError:
        return process.resident_bytes


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
