"""Each attempt's own namespaces, inside those that bubblewrap made for the fork server.

Run as a module, it takes every step once, to tell whether this machine allows them.
"""

import contextlib
import os
import sys

from rollmesh.runtime import linux
from rollmesh.runtime.linux import (
    BIND,
    NEW_IPC,
    NEW_MOUNTS,
    NEW_NETWORK,
    NEW_PIDS,
    NEW_USERS,
    NO_DEVICES,
    NO_EXEC,
    NO_SUID,
    READ_ONLY,
    RECURSIVE,
)

PRIVATE = "/rollmesh"
WORK = f"{PRIVATE}/work"
TASK_FILE = f"{PRIVATE}/task.json"
TEMPORARY = ("/tmp", "/dev/shm")
DEVICES = tuple(f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom"))


class Namespaces:
    """It is made in the fork server. Its methods come in the order in which an attempt's processes call them."""

    def __init__(self, network: bool, megabytes: int, hidden: list[str], runs: str) -> None:
        self.network = network
        self._megabytes = megabytes
        self._hidden = hidden
        self._runs = runs
        self._folder = os.getcwd()
        self._pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
        # What is shown under /tmp, such as a project, has to be carried over into each new /tmp.
        self._carried = {folder: os.listdir(folder) for folder in TEMPORARY if not os.path.ismount(folder)}
        for device in DEVICES:
            linux.make_read_only(device)  # or an agent of root's could change its mode, for the whole machine
        os.dup2(null := os.open(os.devnull, os.O_RDONLY), 0)
        os.close(null)
        self._mount_private_folders()

    def undo(self) -> None:
        """Put the mounts back, for a fork server that has to start over."""
        for folder in (*self._carried, PRIVATE):
            linux.unmount(folder)
        os.chdir(self._folder)

    def fork(self) -> int:
        """Fork a reaper. It is the first process of a new PID namespace, which ends with it."""
        linux.call("unshare", NEW_PIDS)
        if reaper := os.fork():
            linux.call("setns", self._pids, NEW_PIDS)
        else:
            os.close(self._pids)
        return reaper

    def furnish(self) -> int:
        """Give the reaper the attempt's own files. Returns the only way to write to /proc, for `confine`."""
        linux.call("unshare", NEW_MOUNTS | NEW_IPC)
        self._hide_again()
        self._mount_private_folders()
        linux.mount("devpts", "/dev/pts", "devpts", NO_SUID | NO_EXEC, "newinstance,ptmxmode=0666")
        linux.mount("proc", "/proc", "proc", NO_SUID | NO_DEVICES | NO_EXEC)
        proc = os.open("/proc", os.O_PATH)
        linux.mount("/proc", "/proc", None, BIND)
        linux.make_read_only("/proc")
        return proc

    def confine(self, proc: int) -> None:
        """Take from the agent's process the network, and every means of undoing the sandbox."""
        user, group = os.getuid(), os.getgid()
        linux.call("unshare", NEW_USERS | (0 if self.network else NEW_NETWORK))
        settings = {
            "self/setgroups": "deny",
            "self/uid_map": f"{user} {user} 1",
            "self/gid_map": f"{group} {group} 1",
            "sys/user/max_user_namespaces": "0",
        }
        for name, value in settings.items():
            os.write(setting := os.open(name, os.O_WRONLY, dir_fd=proc), value.encode())
            os.close(setting)
        os.close(proc)
        if not self.network:
            linux.raise_loopback()
        linux.drop_privileges()

    def _hide_again(self) -> None:
        """A file that is replaced loses its cover, and runs may have started since the fork server did."""
        runs = []
        with contextlib.suppress(OSError):
            runs = [run.path for run in os.scandir(self._runs) if os.path.exists(f"{run.path}/run.json")]
        for path in (*self._hidden, *runs):
            if os.path.isfile(path):
                linux.mount(os.devnull, path, None, BIND)
            elif os.path.isdir(path) and not _is_in_memory(path):
                linux.mount("tmpfs", path, "tmpfs", READ_ONLY)

    def _mount_private_folders(self) -> None:
        linux.mount("tmpfs", PRIVATE, "tmpfs", NO_SUID | NO_DEVICES, f"mode=0700,size={self._megabytes}m")
        os.mkdir(WORK)
        for folder, names in self._carried.items():
            os.mkdir(fresh := f"{PRIVATE}/{os.path.basename(folder)}")
            os.chmod(fresh, 0o1777)
            for name in names:
                _carry(f"{folder}/{name}", f"{fresh}/{name}")
            linux.mount(fresh, folder, None, BIND | RECURSIVE)
        # From the old working folder, `..` would lead to the mounts that were just covered.
        os.chdir(self._folder)


def _is_in_memory(path: str) -> bool:
    """Whether a folder is one of the sandbox's own making, and so shows nothing of the machine's."""
    return os.path.ismount(path) or os.stat(path).st_dev == os.stat("/").st_dev


def _carry(source: str, target: str) -> None:
    if os.path.islink(source):
        os.symlink(os.readlink(source), target)
        return
    if os.path.isdir(source):
        os.mkdir(target)
    else:
        os.mknod(target)
    linux.mount(source, target, None, BIND | RECURSIVE)


if __name__ == "__main__":
    trial = Namespaces(network=False, megabytes=1, hidden=[], runs=PRIVATE)
    if trial.fork():
        sys.exit(os.wait()[1] != 0)
    trial.confine(trial.furnish())
