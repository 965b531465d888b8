"""Keeps a process tree on a lifeline, so that none of it outlives whoever holds the other end.

Run as a script, it starts a command, and ends the command's whole tree when standard input closes or the command ends.
It uses the standard library alone, since it also runs in agents' own environments.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_LINUX = sys.platform == "linux"
_libc = ctypes.CDLL(None)


def fork_watched() -> int:
    """Fork as `os.fork` does. On Linux the child's orphans become ours, even those that start a new session."""
    if _LINUX:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = os.fork()
    if child == 0:
        os.setsid()
        if _LINUX:
            _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    return child


def watch(child: int, lifeline: int) -> int:
    """Wait until the child ends or the lifeline closes, then end the whole tree.

    Returns the child's exit status, or minus the signal that ended it.
    """
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: _kill(child, signal.SIGTERM))
    while True:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == child:
            break
        if not ended and not all(os.read(ready, 4096) for ready in select.select([lifeline, woken], [], [])[0]):
            _kill(child)
            status = os.waitpid(child, 0)[1]
            break
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _end_the_rest(child)
    return os.waitstatus_to_exitcode(status)


def _end_the_rest(child: int) -> None:
    _kill(-child)
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for orphan in _children():
                    _kill(orphan)
                os.waitpid(-1, 0)


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{name}/stat", "rb") as stat:
            if stat.read().rpartition(b")")[2].split()[1:2] == [b"%d" % os.getpid()]:
                found.append(int(name))
    return found


def _kill(pid: int, number: int = signal.SIGKILL) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def become(command: list[str]) -> None:
    """Replace this process with a command, or exit as a shell does when it cannot."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        os.write(2, f"{command[0]}: {error.strerror}\n".encode())
        os._exit(127)


def main(command: list[str]) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)
    child = fork_watched()
    if child == 0:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        become(command)
    status = watch(child, 0)
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL's handler cannot be set
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


if __name__ == "__main__":
    main(sys.argv[1:])
