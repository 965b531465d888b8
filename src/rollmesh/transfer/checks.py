"""Checks of weights that run on the device that holds them, and copy nothing whole."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from rollmesh.errors import RollmeshError

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# torch sums a widened copy.
_SUMMED_AT_ONCE = 1 << 24


def fingerprint(tensors: Iterable[Tensor], dtype: torch.dtype) -> int:
    """The sum of the bit patterns in `dtype`, as signed integers, modulo 2^64. Fusing or splitting tensors keeps it."""
    total = 0
    for tensor in tensors:
        value = tensor.detach().to(dtype) if tensor.is_floating_point() else tensor
        bits = value.view(_INTEGERS[value.element_size()])
        if bits.is_cpu:
            total += int(bits.numpy().sum(dtype=np.int64))
        else:
            total += int(sum(piece.sum(dtype=torch.int64) for piece in bits.flatten().split(_SUMMED_AT_ONCE)))
    return total % 2**64


def is_finite(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() and tensor.numel()):
        return True
    return bool(torch.stack(torch.aminmax(tensor.detach())).isfinite().all())


def require_finite(name: str, tensor: Tensor) -> None:
    if not is_finite(tensor):
        raise RollmeshError(f"{name} is not finite, so the weights were not given out. Lower train.learning_rate.")
