"""Packing tensors of any size into buckets of one size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from rollmesh.transfer.checks import is_finite, require_finite


class Piece(NamedTuple):
    """The part of a flattened tensor that lies in one bucket."""

    name: str
    shape: list[int]
    start: int
    length: int


@dataclass(frozen=True)
class Bucket:
    values: Tensor
    """Flat, and of one dtype."""
    pieces: list[Piece]

    def parts(self) -> Iterator[tuple[Piece, Tensor]]:
        return zip(self.pieces, self.values.split([piece.length for piece in self.pieces]), strict=True)

    def require_finite(self) -> None:
        if not is_finite(self.values):
            for piece, values in self.parts():
                require_finite(piece.name, values)


def pack(tensors: Iterable[tuple[str, Tensor]], space: Tensor) -> Iterator[Bucket]:
    """Each bucket lies in the bytes of `space`, so it is good only until the next is asked for."""
    pieces: list[Piece] = []
    used = 0
    for name, tensor in tensors:
        flat, start = tensor.detach().flatten(), 0
        while True:
            if pieces and (used == len(space) or space.dtype != flat.dtype):
                yield Bucket(space[:used], pieces)
                pieces, used = [], 0
            space = space.view(flat.dtype)
            length = min(len(flat) - start, len(space) - used)
            space[used : used + length].copy_(flat[start : start + length])
            pieces.append(Piece(name, list(tensor.shape), start, length))
            used, start = used + length, start + length
            if start == len(flat):
                break
    if pieces:
        yield Bucket(space[:used], pieces)
