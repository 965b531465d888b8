"""The recurrent states of a hybrid model, which are too large to keep for every token in the cache."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_EMPTY = 0


class Snapshots:
    """Which row of each recurrence's pool holds the state after which slot. Row 0 is the state before any token."""

    def __init__(self, capacity: int) -> None:
        self.rows = capacity + 1
        self._row_of: OrderedDict[int, int] = OrderedDict()
        self._free = list(range(capacity, _EMPTY, -1))
        self._fleeting: set[int] = set()

    def resume_at(self, path: Sequence[int], limit: int) -> int:
        """The longest start of a path, up to the limit, whose state is here."""
        return next((length for length in range(limit, 0, -1) if path[length - 1] in self._row_of), 0)

    def move(self, runs: Sequence[tuple[int | None, int, int]]) -> tuple[list[int], list[int]]:
        """The rows that runs start from and end in, given each one's slot before it, its last slot and its length.

        A state after a single token goes as soon as a run leaves it, so that a reply keeps one row and not one a token.
        """
        sources = [_EMPTY if before is None else self._row_of[before] for before, _, _ in runs]
        for before, _, _ in runs:
            if before in self._fleeting:
                self.forget(before)
            elif before is not None and before in self._row_of:
                self._row_of.move_to_end(before)
        for _, last, length in runs:
            self.forget(last)
            if not self._free:
                self.forget(next(iter(self._row_of)))
            self._row_of[last] = self._free.pop()
            if length == 1:
                self._fleeting.add(last)
        return sources, [self._row_of[last] for _, last, _ in runs]

    def forget(self, slot: int) -> None:
        self._fleeting.discard(slot)
        if slot in self._row_of:
            self._free.append(self._row_of.pop(slot))


@dataclass(frozen=True)
class PooledStates:
    """One recurrence's states in one pass. All are read first, as a run may end in a row that another starts from."""

    pool: Tensor
    sources: Tensor
    targets: list[int]

    def before(self, runs: list[int]) -> Tensor:
        return self.sources if runs == list(range(len(self.sources))) else self.sources[runs]

    def keep(self, runs: list[int], after: Tensor) -> None:
        rows = torch.tensor([self.targets[run] for run in runs]).to(self.pool.device, non_blocking=True)
        self.pool.index_copy_(0, rows, after.to(self.pool.dtype))
