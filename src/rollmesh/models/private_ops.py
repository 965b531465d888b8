"""The operators that torch keeps private. Each caller has a plain path, for when `has_...` is false.

Public attention hides the log-sum-exps by which parts are joined, and public linear layers keep no packed weight.
CUDA IPC handles, in `rollmesh.transfer.links`, are private too, and `mesh.stream_weights` is their switch.
"""

import platform
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

_enabled = True


def enable(fast_kernels: bool) -> None:
    """For the whole process, from `model.fast_kernels`."""
    global _enabled
    _enabled = fast_kernels


def has_cpu_attention() -> bool:
    return _enabled and hasattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu_backward")


def cpu_attention(*arguments: Any, **options: Any) -> Sequence[Tensor]:
    return tuple(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*arguments, **options))


def cpu_attention_backward(*arguments: Any, **options: Any) -> Sequence[Tensor]:
    return tuple(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*arguments, **options))


def has_cuda_attention(device: torch.device) -> bool:
    return _enabled and _runs_flash_attention(device)


@cache
def _runs_flash_attention(device: torch.device) -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def cuda_attention(*arguments: Any, **options: Any) -> Sequence[Tensor]:
    return tuple(torch.ops.aten._flash_attention_forward(*arguments, **options))


def cuda_attention_backward(*arguments: Any, **options: Any) -> Sequence[Tensor]:
    return tuple(torch.ops.aten._flash_attention_backward(*arguments, **options))


def has_onednn_linear() -> bool:
    return _enabled and platform.machine() == "x86_64" and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")


def pack_linear_weight(weight: Tensor, usual_rows: int) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, usual_rows)
    return packed


def onednn_linear(weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")
    return output
