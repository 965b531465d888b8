"""A recurrence over the runs of a row, each of which starts from the state that its parent ended in."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rollmesh.models.tree_attention.interface import Indices, Step

# Runs that are shorter than this cost little more than one token.
_SHORT = 16
# A batch holds a state for each run, and its inputs with their padding.
_MOST_RUNS = 64


class States(Protocol):
    def before(self, runs: list[int]) -> Tensor:
        """Stacked, one for each run."""

    def keep(self, runs: list[int], after: Tensor) -> None: ...


class RunBatches:
    """Runs of one level and of like length go through a step together. A run's level is above its parent's."""

    def __init__(self, lengths: Indices, levels: Indices, device: torch.device) -> None:
        self._batches = list(_batches(lengths, levels))
        self._lengths = [torch.from_numpy(lengths[runs]).to(device) for runs in self._batches]
        self._shapes = [(len(runs), int(lengths[runs[0]])) for runs in self._batches]
        starts, padding, parts = lengths.cumsum() - lengths, int(lengths.sum()), []
        for runs in self._batches:
            steps = np.arange(lengths[runs[0]])
            parts.append(np.where(steps < lengths[runs, None], starts[runs, None] + steps, padding).ravel())
        nodes = np.concatenate(parts)
        self._nodes = torch.from_numpy(nodes).to(device)
        self._places = torch.from_numpy(nodes.argsort()[:padding]).to(device)

    def scan(self, step: Step, states: States, inputs: Sequence[Tensor]) -> Tensor:
        outputs = []
        for runs, lengths, *batch in zip(self._batches, self._lengths, *map(self._padded, inputs), strict=True):
            output, after = step(states.before(runs), lengths, *batch)
            states.keep(runs, after)
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._places)

    def _padded(self, values: Tensor) -> list[Tensor]:
        """One gather for all batches, since the gradient of each is a tensor of the whole row's size."""
        gathered = torch.cat([values, torch.zeros_like(values[:1])]).index_select(0, self._nodes)
        parts = gathered.split([runs * longest for runs, longest in self._shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._shapes, strict=True)]


def _batches(lengths: Indices, levels: Indices) -> Iterator[list[int]]:
    """The longest run comes first in each. Lone tokens stay apart, as they have a kernel of their own."""
    batch: list[int] = []
    for run in np.lexsort((-lengths, levels)).tolist():
        if batch:
            longest, length = lengths[batch[0]], lengths[run]
            alike = length == longest or (length > 1 and longest <= max(2 * length, _SHORT))
            if levels[run] != levels[batch[0]] or not alike or len(batch) == _MOST_RUNS:
                yield batch
                batch = []
        batch.append(run)
    yield batch
