"""Attention under an explicit mask, with public operators alone. It suits any device, number type and head size."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from rollmesh.models.tree_attention.interface import Attention, Keys, take

_RECOMPUTE_BEYOND_KEYS = 4096


@dataclass(frozen=True)
class MaskedBlock:
    queries: slice
    shared: Keys | None
    """Every query sees these."""
    own: Keys
    mask: Tensor | None
    """Added to the scores of `own`, as [queries, keys]. Without one, they are the queries themselves, and causal."""


def additive_mask(visible: npt.NDArray[np.bool_], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Made once for all layers: attention would convert a boolean mask in each, and keep every copy for backward."""
    hidden = torch.from_numpy(~visible).to(device)
    return torch.zeros(visible.shape, device=device, dtype=dtype).masked_fill_(hidden, -torch.inf)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, attention: Attention) -> Tensor:
    """The mask is added to the scores, and holds any window. Without one, a lone query sees all; several are causal."""
    heads, queries = query.shape[1:3]
    if attention.sinks is not None:
        if mask is None:
            mask = query.new_full((queries, key.shape[2]), -torch.inf).triu(key.shape[2] - queries + 1)
        sinks = attention.sinks.to(mask.dtype)[:, None, None].expand(-1, queries, 1)
        mask = torch.cat([mask.expand(heads, -1, -1), sinks], dim=2)[None]
        key, value = pad(key, (0, 0, 0, 1)), pad(value, (0, 0, 0, 1))
    if query.is_cuda:
        # CUDA's only fused kernel for masks, float32 or large heads has no grouped queries.
        key, value = (states.repeat_interleave(heads // key.shape[1], dim=1) for states in (key, value))
    causal = mask is None and queries > 1
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=attention.scale, enable_gqa=True
    )


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, blocks: list[MaskedBlock], attention: Attention
) -> Tensor:
    queries = query.split([block.queries.stop - block.queries.start for block in blocks], dim=2)
    return torch.cat([_block(*pair, key, value, attention) for pair in zip(blocks, queries, strict=True)], dim=2)


def _block(block: MaskedBlock, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
    """A large block's keys and mask are made again for the backward pass."""
    if block.shared is None or block.mask is None:
        return attend(query, take(key, block.own), take(value, block.own), block.mask, attention)
    shared, mask = block.shared, block.mask
    count = shared.stop - shared.start if isinstance(shared, slice) else len(shared)

    def joined(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = (torch.cat([take(states, shared), take(states, block.own)], dim=2) for states in (key, value))
        return attend(query, key, value, pad(mask, (count, 0)), attention)

    if count <= _RECOMPUTE_BEYOND_KEYS:
        return joined(query, key, value)
    output: Tensor = checkpoint(joined, query, key, value, use_reentrant=False, preserve_rng_state=False)
    return output
