"""A sequence of tokens that is held as its difference from another."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollmesh.tokens import Tokens


@dataclass(frozen=True, slots=True, eq=False)
class ChainedTokens:
    """The first `shared` tokens of `base`, and then its own. `np.asarray` spells it out.

    So a conversation's prompts take the memory of the longest one between them.
    """

    base: ChainedTokens | None = field(repr=False)
    shared: int
    own: Tokens

    def __len__(self) -> int:
        return self.shared + len(self.own)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Tokens:
        whole, missing = np.empty(len(self), dtype or np.int32), len(self)
        link: ChainedTokens | None = self
        while link is not None and missing:
            if link.shared < missing:
                whole[link.shared : missing] = link.own[: missing - link.shared]
                missing = link.shared
            link = link.base
        return whole
