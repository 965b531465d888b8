"""The seam between the training loop and whatever computes gradients."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from rollmesh.transfer.stream import Order
from rollmesh_learner.algorithm.types import Batch, Update


class Backend(Protocol):
    """Its methods block, and the loop calls them one at a time, on a thread.

    A back end raises RollmeshError, with its weights unchanged or unusable, when a step cannot be taken.
    If the config is `colocated`, it keeps next to nothing on its GPUs between calls. `export_weights`, `send_weights`
    and `save` may then be called while vLLM is awake, and must make do with room for a few tensors.
    """

    dtype: str
    """The torch name of the number type that it computes in. Empty if it has no weights."""
    vocab_size: int
    """How many tokens its tokenizer has."""
    streams: bool
    """Whether its weights are on this machine, so that `send_weights` can be called."""

    def train(self, batch: Batch) -> Update: ...

    def export_weights(self, folder: Path, dtype: str) -> int:
        """Fill an empty folder with what an engine loads, in the engine's dtype. Returns the fingerprint."""

    def send_weights(self, order: Order) -> int:
        """Stream the same to an engine's receivers. Returns the fingerprint."""

    def score(self, ids: Sequence[int]) -> list[float]:
        """The logprob of each token after the first, at temperature 1."""

    def save(self, folder: Path) -> None:
        """Fill an empty folder, so that `from_pretrained` loads it with its tokenizer, and `load` resumes exactly."""

    def load(self, folder: Path) -> None: ...

    def close(self) -> None: ...
