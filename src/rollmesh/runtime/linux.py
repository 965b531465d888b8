"""The system calls of a sandbox that `os` lacks. It uses the standard library alone, since it runs inside one."""

import ctypes
import fcntl
import os
import socket
import struct
from collections.abc import Collection
from typing import BinaryIO

NEW_MOUNTS, NEW_IPC, NEW_USERS, NEW_PIDS, NEW_NETWORK = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
READ_ONLY, NO_SUID, NO_DEVICES, NO_EXEC, REMOUNT, BIND, RECURSIVE = 1, 2, 4, 8, 0x20, 0x1000, 0x4000
CAPABILITIES = {"CHOWN": 0, "DAC_OVERRIDE": 1, "FOWNER": 3, "FSETID": 4, "KILL": 5, "SETGID": 6, "SETUID": 7}
CAPABILITIES |= {"NET_BIND_SERVICE": 10}

_CLOSE_ON_EXEC, _DETACH = 1, 2
_PR_SET_DUMPABLE, _PR_CAPBSET_DROP, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 4, 24, 36, 38
_CAPABILITY_HEADER = struct.pack("Ii", 0x20080522, 0)
_SIOCSIFFLAGS, _LOOPBACK_UP = 0x8914, struct.pack("16sH22x", b"lo", 1)
_KEYCTL, _JOIN_SESSION_KEYRING = {"x86_64": 250, "aarch64": 219}.get(os.uname().machine), 1
_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object, about: str | None = None) -> None:
    if getattr(_libc, name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}", about)


def mount(source: str, target: str, kind: str | None, flags: int, options: str = "") -> None:
    arguments = os.fsencode(source), os.fsencode(target), kind and kind.encode(), ctypes.c_ulong(flags)
    call("mount", *arguments, os.fsencode(options), about=target)


def unmount(path: str) -> None:
    call("umount2", os.fsencode(path), _DETACH, about=path)


def make_read_only(path: str) -> None:
    kept = os.statvfs(path).f_flag & (NO_SUID | NO_DEVICES | NO_EXEC)
    mount("none", path, None, REMOUNT | BIND | READ_ONLY | kept)


def memory_file() -> BinaryIO:
    """It needs no folder. Some builds of Python, such as conda-forge's, lack `os.memfd_create`."""
    if (descriptor := _libc.memfd_create(b"rollmesh", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "w+b")


def raise_loopback() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, _LOOPBACK_UP)


def guard_over_children() -> None:
    """Adopt their orphans, and keep them from tracing this process or opening its descriptors."""
    call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)


def drop_privileges(kept: Collection[str] = (), user: tuple[int, int] | None = None) -> None:
    """For good. Only root keeps the `kept` capabilities."""
    if _KEYCTL:
        _libc.syscall(_KEYCTL, _JOIN_SESSION_KEYRING, None)
    numbers = {CAPABILITIES[name] for name in kept} if not (user and user[0]) else set()
    for capability in set(range(64)) - numbers:
        _libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0)
    if user:
        os.setgroups([])
        os.setgid(user[1])
        os.setuid(user[0])
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    mask = sum(1 << number for number in numbers)
    call("capset", ctypes.create_string_buffer(_CAPABILITY_HEADER), struct.pack("III12x", mask, mask, 0))
