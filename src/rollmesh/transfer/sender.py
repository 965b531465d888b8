"""The learner's end of a transfer."""

import logging
import secrets
import socket
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from rollmesh.transfer.buckets import Bucket, pack
from rollmesh.transfer.channel import Channel, explain
from rollmesh.transfer.checks import fingerprint
from rollmesh.transfer.links import Broadcast, BroadcastGroup, Link, SharedSlot, gpu_of
from rollmesh.transfer.stream import Address, TransferError

log = logging.getLogger(__name__)
# On a GPU, each bucket costs a few waits. On a CPU, a small one is still in the cache when it is checked and read.
BUCKET_BYTES = {"cuda": 256 << 20, "cpu": 4 << 20}


class Sender:
    def __init__(self, device: torch.device, timeout: float = 120, always_group: bool = False) -> None:
        """A receiver that is silent for `timeout` seconds is left behind. `always_group` tests the way between GPUs."""
        self._device = device
        self._timeout = timeout
        self._always_group = always_group
        self._size = BUCKET_BYTES[device.type]
        self._groups: dict[str, BroadcastGroup] = {}

    def send(self, tensors: Iterable[tuple[str, Tensor]], receivers: Sequence[Address], dtype: torch.dtype) -> int:
        """Returns the fingerprint. It goes through all the tensors, even if every receiver is lost on the way."""
        peers = [_Peer(address, self._timeout) for address in receivers]
        total = 0
        try:
            self._with_each(peers, self._open)
            for bucket in pack(tensors, torch.empty(self._size, dtype=torch.uint8, device=self._device)):
                bucket.require_finite()
                total = (total + fingerprint([bucket.values], dtype)) % 2**64
                self._with_each(peers, partial(_Peer.send, bucket=bucket))
            self._with_each(peers, partial(_Peer.finish, total=total))
        except BaseException as error:
            for peer in peers:
                self._leave(peer, error)
            raise
        return total

    def _open(self, peer: "_Peer") -> None:
        address, channel, own = peer.address, peer.channel, gpu_of(self._device)
        peer.connect()
        if self._always_group or (own and address.gpu and own != address.gpu):
            peer.link = Broadcast(channel, self._group(peer))
        elif own and address.gpu:
            peer.link = SharedSlot.on_gpu(channel, self._size, self._device)
        else:
            peer.link = SharedSlot.in_host_memory(channel, self._size)

    def _group(self, peer: "_Peer") -> BroadcastGroup:
        path, kept = peer.address.path, self._groups.get(peer.address.path)
        if kept and kept.name == peer.address.group:
            peer.channel.send(group=kept.name, timeout=self._timeout)
            return kept
        self._forget_group(path)
        name = f"{path}.{secrets.token_hex(4)}"
        peer.channel.send(group=name, timeout=self._timeout)
        self._groups[path] = BroadcastGroup(name, 0, self._device, self._timeout)
        return self._groups[path]

    def _with_each(self, peers: list["_Peer"], step: Callable[["_Peer"], None]) -> None:
        for peer in list(peers):
            try:
                step(peer)
            except (OSError, RuntimeError, TransferError) as error:
                log.warning("the weights go on without the receiver at %s: %s", peer.address.path, explain(error))
                peers.remove(peer)
                self._leave(peer, error)

    def _leave(self, peer: "_Peer", error: BaseException) -> None:
        peer.channel.close(error)
        self._forget_group(peer.address.path)

    def _forget_group(self, path: str) -> None:
        if group := self._groups.pop(path, None):
            group.abort()


class _Peer:
    """A receiver says when it is ready for more, and works on one bucket while the sender packs the next."""

    link: Link

    def __init__(self, address: Address, timeout: float) -> None:
        self.address = address
        self._connection = socket.socket(socket.AF_UNIX)
        self._connection.settimeout(timeout)
        self.channel = Channel(self._connection)

    def connect(self) -> None:
        self._connection.connect(self.address.path)

    def send(self, bucket: Bucket) -> None:
        self.channel.receive()
        values = bucket.values
        self.channel.send(dtype=str(values.dtype).removeprefix("torch."), size=values.nbytes, pieces=bucket.pieces)
        self.link.send(values.view(torch.uint8))

    def finish(self, total: int) -> None:
        self.channel.receive()
        self.channel.send(fingerprint=total)
        self.channel.receive()  # shared memory is freed only when the receiver has let go of it
        self.channel.close()


def share_of(rank: int, gpus: Sequence[str], receivers: Sequence[Address]) -> list[Address]:
    """The receivers that one of several senders serves: those on its own GPU, and its part of the rest."""
    rest = [one for one in receivers if not one.gpu or one.gpu not in gpus]
    return [one for one in receivers if one not in rest and gpus.index(one.gpu) == rank] + rest[rank :: len(gpus)]
