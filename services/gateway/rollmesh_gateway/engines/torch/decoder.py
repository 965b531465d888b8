"""The seam between batching and the way in which a model keeps its past."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from rollmesh_gateway.engines.torch.generation import Generation


class Decoder(Protocol):
    def known(self, reply: Generation) -> Tensor | None:
        """The logits of a reply's next token, if they need no forward pass."""

    def forward(self, replies: Sequence[Generation]) -> dict[Generation, Tensor]:
        """Do a pass's worth of work, and give the next logits of the replies that it brought up to date.

        Earlier replies take room from later ones, so the first always gets on.
        """

    def release(self, reply: Generation) -> None:
        """Give up a reply's room. If it goes on, its past is found or computed again."""

    def clear(self) -> None:
        """Forget everything that was computed."""
