"""The ways in which a bucket's bytes get from a sender's device to a receiver's."""

import mmap
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as distributed
from torch import Tensor

from rollmesh.transfer.channel import Channel
from rollmesh.transfer.stream import TransferError

_POLL_SECONDS = 0.001


class Link(Protocol):
    """Each end has one. The sender sends again only when the receiver has said that it is done with the last bytes."""

    def send(self, data: Tensor) -> None: ...

    def receive(self, size: int) -> Tensor: ...


class SharedSlot:
    """Memory that both processes have mapped: the host's, or through CUDA IPC that of the GPU which they share."""

    def __init__(self, channel: Channel, slot: Tensor) -> None:
        self._channel = channel
        self._slot = slot

    @classmethod
    def in_host_memory(cls, channel: Channel, size: int) -> "SharedSlot":
        # A file with no name leaves nothing behind, and is not bounded by a container's small /dev/shm.
        linux = hasattr(os, "memfd_create")
        with open(os.memfd_create("weights"), "r+b") if linux else tempfile.TemporaryFile() as file:
            file.truncate(size)
            channel.send([file.fileno()], size=size)
            return cls(channel, _mapped(file.fileno(), size))

    @classmethod
    def on_gpu(cls, channel: Channel, size: int, device: torch.device) -> "SharedSlot":
        slot = torch.empty(size, dtype=torch.uint8, device=device)
        # The first field is the GPU's number, which may be another for the receiver.
        _, *fields = slot.untyped_storage()._share_cuda_()
        channel.send(size=size, handle=[field.hex() if isinstance(field, bytes) else field for field in fields])
        return cls(channel, slot)

    @classmethod
    def join(cls, channel: Channel, offer: dict[str, Any], device: torch.device) -> "SharedSlot":
        if "handle" not in offer:
            with open(offer["descriptors"][0], "r+b") as file:
                return cls(channel, _mapped(file.fileno(), offer["size"]))
        fields = [bytes.fromhex(field) if isinstance(field, str) else field for field in offer["handle"]]
        slot = torch.empty(0, dtype=torch.uint8, device=device)
        return cls(channel, slot.set_(torch.UntypedStorage._new_shared_cuda(slot.device.index, *fields)))

    def send(self, data: Tensor) -> None:
        self._slot[: len(data)].copy_(data)
        finish_work(self._slot.device)
        self._channel.send()

    def receive(self, size: int) -> Tensor:
        self._channel.receive()
        return self._slot[:size]


class BroadcastGroup:
    """A process group of the two ends alone, so that a dead receiver holds up no other: NCCL on GPUs, or else gloo.

    Making one is slow, so both ends keep it for as long as their transfers succeed.
    """

    def __init__(self, name: str, rank: int, device: torch.device, timeout: float) -> None:
        self.name = name
        self.device = device
        self.timeout = timeout
        # The two meet in a file, so that no port is opened for it.
        store = distributed.FileStore(name, 2)  # type: ignore[attr-defined]
        store.set_timeout(timedelta(seconds=timeout))
        self.backend = (_nccl if device.type == "cuda" else _gloo)(store, rank, timedelta(seconds=timeout))

    def abort(self) -> None:
        self.backend.abort()


class Broadcast:
    """A link over a group."""

    def __init__(self, channel: Channel, group: BroadcastGroup) -> None:
        self._channel = channel
        self._group = group

    def send(self, data: Tensor) -> None:
        self._broadcast(data)

    def receive(self, size: int) -> Tensor:
        return self._broadcast(torch.empty(size, dtype=torch.uint8, device=self._group.device))

    def _broadcast(self, data: Tensor) -> Tensor:
        work, deadline = self._group.backend.broadcast([data]), time.monotonic() + self._group.timeout
        # NCCL would wait for a dead process, and hold up everything else on this GPU.
        while not work.is_completed():
            if self._channel.hangs_up(_POLL_SECONDS) or time.monotonic() > deadline:
                raise TransferError("the other end stopped in mid-bucket")
        work.wait()
        return data


def gpu_of(device: torch.device) -> str:
    """A name for a GPU on which all processes agree, whichever they can see. Empty for a CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def finish_work(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _mapped(descriptor: int, size: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)


def _nccl(store: Any, rank: int, timeout: timedelta) -> Any:
    kind: Any = distributed.ProcessGroupNCCL
    options = kind.Options()
    options._timeout = timeout
    # By default, torch ends the process when its peer is lost. This has it give up only the group.
    with _variable("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2"):
        return kind(store, rank, 2, options)


def _gloo(store: Any, rank: int, timeout: timedelta) -> Any:
    kind: Any = distributed.ProcessGroupGloo
    options = kind._Options()
    options._timeout, options._devices = timeout, [kind.create_device(hostname="127.0.0.1")]
    return kind(store, rank, 2, options)


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})
