"""Each attempt's own namespaces, inside those that bubblewrap made for the fork server.

Run as a script, it takes every step once, to tell whether this machine allows them.
"""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
import sys

PRIVATE = "/rollmesh"
WORK = f"{PRIVATE}/work"
TASK_FILE = f"{PRIVATE}/task.json"
TEMPORARY = ("/tmp", "/dev/shm")
DEVICES = tuple(f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom"))

_NEW_MOUNTS, _NEW_IPC, _NEW_USERS, _NEW_PIDS, _NEW_NETWORK = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_EXEC, _REMOUNT, _BIND, _RECURSIVE = 1, 2, 4, 8, 0x20, 0x1000, 0x4000
_DETACH = 2
_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 24, 38
_CAPABILITY_HEADER = struct.pack("Ii", 0x20080522, 0)
_SIOCSIFFLAGS, _LOOPBACK_UP = 0x8914, struct.pack("16sH22x", b"lo", 1)
_KEYCTL, _JOIN_SESSION_KEYRING = {"x86_64": 250, "aarch64": 219}.get(os.uname().machine), 1
_libc = ctypes.CDLL(None, use_errno=True)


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
            _make_read_only(device)  # or an agent of root's could change its mode, for the whole machine
        os.dup2(null := os.open(os.devnull, os.O_RDONLY), 0)
        os.close(null)
        self._mount_private_folders()

    def undo(self) -> None:
        """Put the mounts back, for a fork server that has to start over."""
        for folder in (*self._carried, PRIVATE):
            _call("umount2", os.fsencode(folder), _DETACH, about=folder)
        os.chdir(self._folder)

    def fork(self) -> int:
        """Fork a reaper. It is the first process of a new PID namespace, which ends with it."""
        _call("unshare", _NEW_PIDS)
        if reaper := os.fork():
            _call("setns", self._pids, _NEW_PIDS)
        else:
            os.close(self._pids)
        return reaper

    def furnish(self) -> int:
        """Give the reaper the attempt's own files. Returns the only way to write to /proc, for `confine`."""
        _call("unshare", _NEW_MOUNTS | _NEW_IPC)
        self._hide_again()
        self._mount_private_folders()
        _mount("devpts", "/dev/pts", "devpts", _NO_SUID | _NO_EXEC, "newinstance,ptmxmode=0666")
        _mount("proc", "/proc", "proc", _NO_SUID | _NO_DEVICES | _NO_EXEC)
        proc = os.open("/proc", os.O_PATH)
        _mount("/proc", "/proc", None, _BIND)
        _make_read_only("/proc")
        return proc

    def confine(self, proc: int) -> None:
        """Take from the agent's process the network, and every means of undoing the sandbox."""
        user, group = os.getuid(), os.getgid()
        _call("unshare", _NEW_USERS | (0 if self.network else _NEW_NETWORK))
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
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, _SIOCSIFFLAGS, _LOOPBACK_UP)
        _drop_privileges()

    def _hide_again(self) -> None:
        """A file that is replaced loses its cover, and runs may have started since the fork server did."""
        runs = []
        with contextlib.suppress(OSError):
            runs = [run.path for run in os.scandir(self._runs) if os.path.exists(f"{run.path}/run.json")]
        for path in (*self._hidden, *runs):
            if os.path.isfile(path):
                _mount(os.devnull, path, None, _BIND)
            elif os.path.isdir(path) and not _is_in_memory(path):
                _mount("tmpfs", path, "tmpfs", _READ_ONLY)

    def _mount_private_folders(self) -> None:
        _mount("tmpfs", PRIVATE, "tmpfs", _NO_SUID | _NO_DEVICES, f"mode=0700,size={self._megabytes}m")
        os.mkdir(WORK)
        for folder, names in self._carried.items():
            os.mkdir(fresh := f"{PRIVATE}/{os.path.basename(folder)}")
            for name in names:
                _carry(f"{folder}/{name}", f"{fresh}/{name}")
            _mount(fresh, folder, None, _BIND | _RECURSIVE)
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
    _mount(source, target, None, _BIND | _RECURSIVE)


def _drop_privileges() -> None:
    if _KEYCTL:
        _libc.syscall(_KEYCTL, _JOIN_SESSION_KEYRING, None)
    capability = 0
    while _libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0) == 0:
        capability += 1
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("capset", ctypes.create_string_buffer(_CAPABILITY_HEADER), bytes(24))


def _make_read_only(path: str) -> None:
    kept = os.statvfs(path).f_flag & (_NO_SUID | _NO_DEVICES | _NO_EXEC)
    _mount("none", path, None, _REMOUNT | _BIND | _READ_ONLY | kept)


def _mount(source: str, target: str, kind: str | None, flags: int, options: str = "") -> None:
    arguments = os.fsencode(source), os.fsencode(target), kind and kind.encode(), ctypes.c_ulong(flags)
    _call("mount", *arguments, options.encode(), about=target)


def _call(name: str, *arguments: object, about: str | None = None) -> None:
    if getattr(_libc, name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}", about)


if __name__ == "__main__":
    trial = Namespaces(network=False, megabytes=1, hidden=[], runs=PRIVATE)
    if trial.fork():
        sys.exit(os.wait()[1] != 0)
    trial.confine(trial.furnish())
