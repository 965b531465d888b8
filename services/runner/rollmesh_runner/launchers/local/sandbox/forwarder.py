"""Carries connections from a sandbox's own loopback to one port on the machine's, and nowhere else."""

import _thread
import contextlib
import resource
import socket
import time

_CHUNK = 1 << 16


def listen(port: int) -> socket.socket:
    """Call it inside the sandbox's network. A socket stays in the network in which it was made."""
    return socket.create_server(("127.0.0.1", port), backlog=4096)


def forward(listener: socket.socket) -> None:
    """Call it outside the sandbox's network. It never returns."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    while True:
        try:
            _thread.start_new_thread(_join, (listener.accept()[0], listener.getsockname()))
        except (OSError, RuntimeError):  # out of descriptors or threads, until a connection ends
            time.sleep(0.05)


def _join(inside: socket.socket, address: tuple[str, int]) -> None:
    with contextlib.suppress(OSError, RuntimeError), inside, socket.socket() as outside:
        outside.connect(address)
        for end in (inside, outside):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sending = _thread.allocate_lock()
        sending.acquire()
        _thread.start_new_thread(_send, (inside, outside, sending))
        _copy(outside, inside)
        sending.acquire()


def _send(inside: socket.socket, outside: socket.socket, sending: _thread.LockType) -> None:
    _copy(inside, outside)
    sending.release()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(_CHUNK):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
