"""Attention on a CPU in two parts for each block of queries: over keys that they all see, and over the rest.

The kernel behind `scaled_dot_product_attention` also gives each query's log-sum-exp, by which the parts are joined
exactly. Given the joined output and log-sum-exp, its backward pass gives each part's share of the gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rollmesh.models import private_ops
from rollmesh.models.tree_attention.interface import Keys, take
from rollmesh.models.tree_attention.masked import MaskedBlock

# From this many queries on, the kernel uses its largest tiles.
_MANY_QUERIES = 768


def can_split(query: Tensor, value: Tensor) -> bool:
    return private_ops.has_cpu_attention() and query.is_cpu and query.shape[3] == value.shape[3]


def split_attention(
    query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[MaskedBlock], scale: float | None
) -> Tensor:
    """Tensors are [1, heads, tokens, head size]."""
    # The kernel takes it for granted that a head's numbers lie side by side.
    query, key, value = (states if states.stride(3) == 1 else states.contiguous() for states in (query, key, value))
    output: Tensor = _Split.apply(query, key, value, blocks, scale)  # type: ignore[no-untyped-call]
    return output


class _Split(torch.autograd.Function):
    """Inside, what belongs to a query is [key heads, query heads for each, tokens, ...]."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[MaskedBlock], scale: float | None
    ) -> Tensor:
        query = _grouped(query, key)
        output, sums = torch.empty_like(query), query.new_empty(query.shape[:3], dtype=torch.float32)
        for block in blocks:
            queries = query[:, :, block.queries]
            part, part_sums = _forward(queries, key, value, block.own, block.mask, block.mask is None, scale)
            if block.shared is not None:
                other, other_sums = _forward(_folded(queries), key, value, block.shared, None, False, scale)
                other, other_sums = _unfolded(other, queries), _unfolded(other_sums, queries)
                part_sums = part_sums.logaddexp(other_sums)
                part = part.float().lerp_(other.float(), (other_sums - part_sums).exp_()[..., None])
            output[:, :, block.queries], sums[:, :, block.queries] = part, part_sums
        ctx.save_for_backward(query, key, value, output, sums)
        ctx.blocks, ctx.scale = blocks, scale
        return output.flatten(0, 1)[None]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, output, sums = ctx.saved_tensors
        of_output, of_query = _grouped(gradients[0].contiguous(), key), torch.empty_like(query)
        of_key, of_value = (torch.zeros_like(states, dtype=torch.float32) for states in (key, value))

        def part(rows: Sequence[Tensor], keys: Keys, mask: Tensor | None, causal: bool) -> Tensor:
            of_rows, queries, outputs, row_sums = rows
            inputs = (queries, _for_each(queries, key, keys), _for_each(queries, value, keys), outputs, row_sums)
            shares = private_ops.cpu_attention_backward(of_rows, *inputs, 0.0, causal, attn_mask=mask, scale=ctx.scale)
            _add_at(of_key, keys, shares[1])
            _add_at(of_value, keys, shares[2])
            return shares[0]

        for block in ctx.blocks:
            rows = [states[:, :, block.queries] for states in (of_output, query, output, sums)]
            of_queries = part(rows, block.own, block.mask, block.mask is None)
            if block.shared is not None:
                of_queries += _unfolded(part([_folded(states) for states in rows], block.shared, None, False), rows[0])
            of_query[:, :, block.queries] = of_queries
        return of_query.flatten(0, 1)[None], of_key.to(key.dtype), of_value.to(value.dtype), None, None


def _forward(
    queries: Tensor, key: Tensor, value: Tensor, keys: Keys, mask: Tensor | None, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    output, sums = private_ops.cpu_attention(
        queries,
        _for_each(queries, key, keys),
        _for_each(queries, value, keys),
        0.0,
        causal,
        attn_mask=mask,
        scale=scale,
    )
    return output, sums


def _grouped(states: Tensor, key: Tensor) -> Tensor:
    return torch.unflatten(states[0], 0, (key.shape[1], -1))


def _for_each(queries: Tensor, states: Tensor, keys: Keys) -> Tensor:
    """With a view of the keys for each query head, the backward pass has that many more tasks for its threads."""
    return take(states, keys).transpose(0, 1).expand(-1, queries.shape[1], -1, -1)


def _add_at(total: Tensor, keys: Keys, shares: Tensor) -> None:
    added = shares.sum(1, dtype=torch.float32)[None]
    if isinstance(keys, slice):
        total[:, :, keys] += added
    else:
        total.index_add_(2, keys, added)


def _folded(rows: Tensor) -> Tensor:
    """Where no mask tells queries apart, a key head's can be dealt out anew, in long runs. Zeros fill the last."""
    flat = rows.flatten(1, 2)
    runs = max(1, min(torch.get_num_threads(), flat.shape[1] // _MANY_QUERIES))
    zeros = flat.new_zeros(len(flat), -flat.shape[1] % runs, *flat.shape[2:])
    return torch.unflatten(torch.cat([flat, zeros], dim=1), 1, (runs, -1))


def _unfolded(folded: Tensor, like: Tensor) -> Tensor:
    return torch.unflatten(folded.flatten(1, 2)[:, : like.shape[1] * like.shape[2]], 1, like.shape[1:3])
