"""A back end with no model, for checking connections and for load tests."""

from collections.abc import Sequence
from pathlib import Path

from rollmesh.transfer.stream import Order
from rollmesh_learner.algorithm.types import Batch, Update


class DummyBackend:
    """It has no weights, so it never updates, and there is nothing to export, score or save."""

    dtype = ""
    vocab_size = 0
    streams = False

    def train(self, batch: Batch) -> Update:
        return Update(updated=False)

    def export_weights(self, folder: Path, dtype: str) -> int:
        return 0

    def send_weights(self, order: Order) -> int:
        return 0

    def score(self, ids: Sequence[int]) -> list[float]:
        return []

    def save(self, folder: Path) -> None:
        pass

    def load(self, folder: Path) -> None:
        pass

    def close(self) -> None:
        pass
