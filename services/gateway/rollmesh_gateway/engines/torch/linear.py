"""Faster linear layers for a CPU.

A pass over a few tokens is bound by reading the weights. torch's BLAS rearranges them for every product, on one thread.
oneDNN reads them on all threads, and can take a copy that was rearranged once.
"""

from functools import partial

import torch

from rollmesh.models import private_ops

# A larger model gets no second copy of its weights.
_MOST_PACKED_BYTES = 2 << 30
_USUAL_ROWS = 32


def accelerate_linear_layers(model: torch.nn.Module) -> None:
    """Call it again whenever the weights have changed."""
    if not private_ops.has_onednn_linear():
        return
    layers = [layer for layer in model.modules() if type(layer) is torch.nn.Linear]
    layers = [layer for layer in layers if layer.weight.is_cpu and layer.weight.dtype == torch.float32]
    pack = sum(layer.weight.nbytes for layer in layers) <= _MOST_PACKED_BYTES
    for layer in layers:
        vars(layer).pop("forward", None)
        weight = private_ops.pack_linear_weight(layer.weight, _USUAL_ROWS) if pack else layer.weight
        layer.forward = partial(private_ops.onednn_linear, weight, layer.bias)  # type: ignore[method-assign]
