"""The connection between a sender and a receiver. It carries JSON and file descriptors, and never a pickle."""

import json
import select
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rollmesh.errors import describe
from rollmesh.transfer.stream import TransferError

_LENGTH_BYTES = 8


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def send(self, descriptors: Sequence[int] = (), **message: Any) -> None:
        body = json.dumps(message).encode()
        socket.send_fds(self._connection, [len(body).to_bytes(_LENGTH_BYTES, "big")], descriptors)
        self._connection.sendall(body)

    def receive(self) -> dict[str, Any]:
        """The next message, with its `descriptors`."""
        length, descriptors, _, _ = socket.recv_fds(self._connection, _LENGTH_BYTES, 1)
        body, size = bytearray(), int.from_bytes(length, "big")
        while len(body) < size and (part := self._connection.recv(size - len(body))):
            body += part
        if not body or len(body) < size:
            raise TransferError("the other end hung up")
        message: dict[str, Any] = json.loads(body)
        if "error" in message:
            raise TransferError(message["error"])
        return {**message, "descriptors": descriptors}

    def hangs_up(self, within_seconds: float) -> bool:
        watch = select.poll()
        watch.register(self._connection, select.POLLHUP)
        return bool(watch.poll(within_seconds * 1000))

    def close(self, error: BaseException | None = None) -> None:
        """Tell the other end why, if it still listens."""
        with self._connection, suppress(OSError):
            if error:
                self._connection.setblocking(False)
                self.send(error=explain(error))


def explain(error: BaseException) -> str:
    return str(error) if isinstance(error, TransferError) else describe(error)
