"""Attention on CUDA in one call of torch's own flash kernel for sequences of different lengths.

Each run of queries is a sequence whose keys are its ancestors and then itself, gathered into one tensor. With fewer
queries than keys the kernel aligns its causal mask to the last key, which is just what a branch needs.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollmesh.models import private_ops
from rollmesh.models.tree_attention.interface import Attention, Indices, Keys, as_keys

# Gathered keys grow with forks times depth. A tree that has more than this takes several calls.
MOST_KEYS = 1 << 17
_LARGEST_HEAD = 256


@dataclass(frozen=True)
class Pack:
    """Neighbouring runs, which one call serves."""

    queries: slice
    keys: Keys
    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int


def can_fuse(query: Tensor, value: Tensor) -> bool:
    size = query.shape[3]
    fits = query.dtype == torch.bfloat16 and size == value.shape[3] <= _LARGEST_HEAD and size % 8 == 0
    return fits and query.is_cuda and private_ops.has_cuda_attention(query.device)


def pack_runs(runs: Iterable[tuple[int, Indices]], window: int | None, device: torch.device) -> list[Pack]:
    """From each run's length and path, in the order of the row. A path is where its keys are, and ends with the run."""
    packs: list[Pack] = []
    for group in _groups((length, path[-(length + window - 1) :] if window else path) for length, path in runs):
        lengths = np.array([[length, len(path)] for length, path in group])
        starts = torch.from_numpy(np.pad(lengths.cumsum(0), ((1, 0), (0, 0))).T.astype(np.int32, order="C")).to(device)
        keys = as_keys(np.concatenate([path for _, path in group]), device)
        first = packs[-1].queries.stop if packs else 0
        queries = slice(first, first + int(lengths[:, 0].sum()))
        packs.append(Pack(queries, keys, starts[0], starts[1], *lengths.max(0).tolist()))
    return packs


def _groups(runs: Iterable[tuple[int, Indices]]) -> Iterator[list[tuple[int, Indices]]]:
    group: list[tuple[int, Indices]] = []
    keys = 0
    for length, path in runs:
        if group and keys + len(path) > MOST_KEYS:
            yield group
            group, keys = [], 0
        group.append((length, path))
        keys += len(path)
    yield group


def fused_attention(query: Tensor, key: Tensor, value: Tensor, packs: Sequence[Pack], attention: Attention) -> Tensor:
    """Tensors are [1, heads, tokens, head size]."""
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    output: Tensor = _Fused.apply(query, key, value, attention.sinks, packs, attention)  # type: ignore[no-untyped-call]
    return output.transpose(0, 1)[None]


class _Fused(torch.autograd.Function):
    """Inside, tensors are [tokens, heads, head size], and log-sum-exps [heads, tokens].

    Gathered keys are not kept. A sink only adds to the log-sum-exp, and given that, the kernel's gradients are right.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        packs: Sequence[Pack],
        attention: Attention,
    ) -> Tensor:
        query = query.contiguous()
        parts = [flash_forward(*_gathered(pack, query, key, value), pack, attention) for pack in packs]
        output, sums = _joined([part[0] for part in parts], 0), _joined([part[1] for part in parts], 1)
        if sinks is not None:
            without, sums = sums, sums.logaddexp(sinks.float()[:, None])
            output.mul_((without - sums).exp_().T[..., None])
        ctx.save_for_backward(query, key, value, sinks, output, sums)
        ctx.packs, ctx.attention = packs, attention
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, sums = ctx.saved_tensors
        of_output, of_queries = gradients[0].contiguous(), []
        of_key, of_value = (states.new_zeros(states.shape, dtype=torch.float32) for states in (key, value))
        for pack in ctx.packs:
            inputs = (*_gathered(pack, query, key, value), output[pack.queries], sums[:, pack.queries].contiguous())
            of_query, of_keys, of_values = flash_backward(of_output[pack.queries], inputs, pack, ctx.attention)
            of_queries.append(of_query)
            of_key, of_value = _added(of_key, pack.keys, of_keys), _added(of_value, pack.keys, of_values)
        of_sinks = None
        if ctx.needs_input_grad[3]:
            shares = (sinks.float()[:, None] - sums).exp_()
            of_sinks = -(shares * (of_output.float() * output).sum(2).T).sum(1)
        return _joined(of_queries, 0), of_key, of_value, of_sinks, None, None


def flash_forward(query: Tensor, key: Tensor, value: Tensor, pack: Pack, attention: Attention) -> tuple[Tensor, Tensor]:
    output, sums, *_ = private_ops.cuda_attention(
        query, key, value, *_layout(pack), return_debug_mask=False, **_options(attention)
    )
    return output, sums


def flash_backward(of_output: Tensor, inputs: Sequence[Tensor], pack: Pack, attention: Attention) -> Sequence[Tensor]:
    """The gradients of the query, key and value, from those three, the output and its log-sum-exps."""
    no_dropout = torch.empty(2, dtype=torch.uint64, device=of_output.device)
    return private_ops.cuda_attention_backward(
        of_output, *inputs, *_layout(pack), no_dropout, no_dropout, **_options(attention)
    )


def _layout(pack: Pack) -> tuple[Any, ...]:
    dropout, causal = 0.0, True
    return pack.query_starts, pack.key_starts, pack.most_queries, pack.most_keys, dropout, causal


def _options(attention: Attention) -> dict[str, Any]:
    window = {"window_size_left": attention.window - 1, "window_size_right": 0} if attention.window else {}
    return {"scale": attention.scale, **window}


def _gathered(pack: Pack, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return query[pack.queries], _taken(key, pack.keys), _taken(value, pack.keys)


def _taken(states: Tensor, keys: Keys) -> Tensor:
    return states[keys].contiguous() if isinstance(keys, slice) else states.index_select(0, keys)


def _added(total: Tensor, keys: Keys, shares: Tensor) -> Tensor:
    if isinstance(keys, slice):
        total[keys] += shares
        return total
    return total.index_add_(0, keys, shares.float())


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]
