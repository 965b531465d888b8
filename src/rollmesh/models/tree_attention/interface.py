"""What a model's layers ask of a plan, so that one row of tokens can hold many sequences.

A model whose attention implementation is `TREE_ATTENTION` takes a batch of one row and a `tree_plan`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

TREE_ATTENTION = "rollmesh_tree"

Indices = npt.NDArray[np.int64]
Keys = slice | Tensor
"""Places along the tokens. A slice needs no copy."""
Step = Callable[..., tuple[Tensor, Tensor]]
"""A recurrence over a batch of runs: (states before, lengths, *inputs) -> (outputs, states after).

Inputs and outputs are [runs, longest run, ...], and a shorter run's inputs end in zeros.
"""


@dataclass(frozen=True)
class Attention:
    """How one layer attends."""

    scale: float | None = None
    window: int | None = None
    """A token sees only so many, itself among them."""
    sinks: Tensor | None = None
    """For each head, the score of one more key, whose value is zero."""


class Plan(Protocol):
    """The layers call it in the same order in every pass."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """Tensors are [1, heads, tokens, head size]."""

    def scan(self, step: Step, initial: Tensor, *inputs: Tensor) -> Tensor:
        """Run a recurrence from each root, whose state is `initial`. Inputs and the output are [tokens, ...]."""


class UnsupportedAttentionError(Exception):
    """The model's attention has something that no plan does."""


def as_keys(places: Indices, device: torch.device) -> Keys:
    if (np.diff(places) == 1).all():
        return slice(int(places[0]), int(places[-1]) + 1)
    return torch.from_numpy(places).to(device)


def take(states: Tensor, keys: Keys) -> Tensor:
    # On a CPU, selecting along the second axis is three times as fast as along the third.
    return states[:, :, keys] if isinstance(keys, slice) else states.squeeze(0).index_select(1, keys)[None]
