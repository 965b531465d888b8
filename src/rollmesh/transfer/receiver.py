"""An engine's end of a transfer."""

import math
import socket
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import torch
from torch import Tensor

from rollmesh.transfer.buckets import Bucket, Piece
from rollmesh.transfer.channel import Channel, explain
from rollmesh.transfer.checks import fingerprint
from rollmesh.transfer.links import Broadcast, BroadcastGroup, Link, SharedSlot, finish_work, gpu_of
from rollmesh.transfer.stream import Address, TransferError

Destination = Callable[[str, list[int]], Tensor | None]
"""Where a tensor of this name and shape goes. With None, it gets new memory."""


class Receiver:
    fingerprint: int
    """That of the last whole transfer."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._listener: socket.socket | None = None
        self._group: BroadcastGroup | None = None

    def listen(self, path: str) -> Address:
        """Wait there for one sender. Only the learner and the engine may be able to reach the path."""
        if self._listener:
            self._listener.close()
        Path(path).unlink(missing_ok=True)
        self._listener = socket.create_server(path, family=socket.AF_UNIX)
        return Address(path, gpu_of(self._device), self._group.name if self._group else "")

    def receive(self, destination: Destination = lambda name, shape: None) -> Generator[tuple[str, Tensor], None, None]:
        """Each tensor, when it is whole. Raises TransferError unless all arrive, with the sender's fingerprint."""
        assert self._listener, "listen first"
        with self._listener:
            channel = Channel(self._listener.accept()[0])
        try:
            yield from self._tensors(channel, destination)
        except BaseException as error:
            channel.close(error)
            self._forget_group()
            if isinstance(error, OSError | RuntimeError | TransferError):
                raise TransferError(f"the transfer of the weights broke off: {explain(error)}") from error
            raise
        channel.send()
        channel.close()

    def _tensors(self, channel: Channel, destination: Destination) -> Iterator[tuple[str, Tensor]]:
        link, total = self._join(channel), 0
        unfinished: dict[str, Tensor] = {}
        channel.send()
        while "fingerprint" not in (header := channel.receive()):
            values = link.receive(header["size"]).view(getattr(torch, header["dtype"])).to(self._device)
            total += fingerprint([values], self._dtype)
            whole = self._unpack(Bucket(values, [Piece(*one) for one in header["pieces"]]), destination, unfinished)
            finish_work(self._device)
            channel.send()
            yield from whole
        if total % 2**64 != header["fingerprint"]:
            raise TransferError(f"fingerprint {total % 2**64:016x} arrived, and {header['fingerprint']:016x} was sent")
        self.fingerprint = header["fingerprint"]

    def _unpack(
        self, bucket: Bucket, destination: Destination, unfinished: dict[str, Tensor]
    ) -> list[tuple[str, Tensor]]:
        whole = []
        for (name, shape, start, length), values in bucket.parts():
            if not start:
                given = destination(name, shape)
                unfinished[name] = values.new_empty(shape) if given is None else given.detach()
            unfinished[name].view(-1)[start : start + length].copy_(values)
            if start + length == math.prod(shape):
                whole.append((name, unfinished.pop(name)))
        return whole

    def _join(self, channel: Channel) -> Link:
        offer = channel.receive()
        if "group" not in offer:
            return SharedSlot.join(channel, offer, self._device)
        if not self._group or self._group.name != offer["group"]:
            self._forget_group()
            self._group = BroadcastGroup(offer["group"], 1, self._device, offer["timeout"])
        return Broadcast(channel, self._group)

    def _forget_group(self) -> None:
        if self._group:
            self._group.abort()
        self._group = None
