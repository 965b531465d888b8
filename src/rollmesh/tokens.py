"""Sequences of token ids."""

from typing import Any

import numpy as np
import numpy.typing as npt

Tokens = npt.NDArray[np.int32]


def shared_length(one: npt.NDArray[Any], other: npt.NDArray[Any]) -> int:
    """The length of the longest prefix of both."""
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length
