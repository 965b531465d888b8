"""How an engine asks the learner for weights. It needs no torch."""

import asyncio
import json
import socket
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from rollmesh.errors import RollmeshError, describe

LOCAL_NCCL_VARIABLES = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_CUMEM_ENABLE": "0"}
"""For the processes that a run starts: NCCL listens on loopback only, and both ends of a stream share memory alike."""


class TransferError(RollmeshError):
    """The weights did not all arrive. What a receiver holds must not be served."""


class LinkError(TransferError):
    """The learner sent everything and the engine is well, yet nothing arrived: they have no link that works."""


@dataclass(frozen=True)
class Address:
    """Where a receiver waits."""

    path: str
    gpu: str = ""
    """Its GPU's UUID. Empty on a CPU."""
    group: str = ""
    """The process group that it has kept from its last transfer."""


@dataclass(frozen=True)
class Order:
    """What an engine asks for."""

    receivers: Sequence[Address]
    dtype: str
    checkpoint_format: bool
    """Tensors as a checkpoint names and cuts them, rather than as transformers' modules hold them."""

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> "Order":
        fields = json.loads(line)
        return cls(**{**fields, "receivers": [Address(**one) for one in fields["receivers"]]})


@dataclass
class Stream:
    """One version of the weights, which the learner sends whenever it is asked, for as long as it has them."""

    socket: Path
    superseded: bool = False
    """Whether it is known that they will not be offered again."""

    def __str__(self) -> str:
        return "the learner's stream"

    def is_open(self) -> bool:
        return _knock(str(self.socket))

    def beside(self, name: str) -> str:
        """A path for a receiver's socket."""
        return str(self.socket.with_name(name))

    async def send(self, order: Order) -> None:
        """Have the learner send to receivers, each of which must say for itself whether it got everything."""
        try:
            reader, writer = await asyncio.open_unix_connection(self.socket)
            with closing(writer):
                writer.write(order.encode())
                answer = await reader.readline()
        except OSError as error:
            raise TransferError(f"the learner does not offer these weights ({describe(error)})") from None
        finally:
            for receiver in order.receivers:
                _knock(receiver.path)  # one that the learner never called would wait for ever
        if problem := json.loads(answer)["error"] if answer else "the learner stopped in mid-transfer":
            raise TransferError(problem)


def _knock(path: str) -> bool:
    """Connect and hang up. Returns whether anyone listens."""
    with socket.socket(socket.AF_UNIX) as connection, suppress(OSError):
        connection.setblocking(False)
        connection.connect(path)
        return True
    return False
