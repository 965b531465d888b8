"""Decoding all replies in one forward pass, over a shared tree of cached prefixes."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollmesh.models.attention import Indices
from rollmesh_gateway.engines.torch.cache import CountTokens, PrefixCache, uncounted
from rollmesh_gateway.engines.torch.planning import Run, plan_blocks
from rollmesh_gateway.engines.torch.reply import Reply

# A long prompt goes in pieces, which bounds memory and the wait of replies that are streaming.
_PREFILL_TOKENS = 512


class TreeDecoder:
    def __init__(self, model: Any, cache_tokens: int, count: CountTokens = uncounted) -> None:
        self._count = count
        self._model = model
        self._cache = PrefixCache(cache_tokens, count)
        self._paths: dict[Reply, list[int]] = {}
        self._pool: list[tuple[Tensor, Tensor]] = []
        """Each layer's keys and values, as [1, heads, slots, head size]."""

    def known(self, reply: Reply) -> Tensor | None:
        path = self._follow(reply)
        return self._cache.logits(path[-1]) if len(path) == len(reply.ids) else None

    def forward(self, replies: Sequence[Reply]) -> dict[Reply, Tensor]:
        runs, tips = self._schedule(replies)
        logits = self._compute(runs, set(tips.values()))
        for slot, row in logits.items():
            self._cache.keep_logits(slot, row)
        return {reply: logits[slot] for reply, slot in tips.items()}

    def release(self, reply: Reply) -> None:
        self._cache.release(self._paths.pop(reply, []))

    def clear(self) -> None:
        self._cache = PrefixCache(self._cache.capacity, self._count)
        self._paths.clear()

    def _follow(self, reply: Reply) -> list[int]:
        path = self._paths.setdefault(reply, [])
        self._cache.follow(path, reply.ids)
        return path

    def _schedule(self, replies: Sequence[Reply]) -> tuple[list[Run], dict[Reply, int]]:
        """What to compute, and the last slot of each reply that will then be up to date."""
        runs: list[Run] = []
        tips: dict[Reply, int] = {}
        computed: set[int] = set()
        prefill = _PREFILL_TOKENS
        for index, reply in enumerate(replies):
            path = self._follow(reply)
            if len(path) < len(reply.ids):
                ids = reply.ids[len(path) : len(path) + prefill + 1]
                if not self._make_room(len(ids), replies[index + 1 :]):
                    break
                self._cache.grow(path, ids)
                prefill -= len(ids) - 1
            else:
                # Its keys are cached, but the logits after them are not.
                ids = [] if path[-1] in computed else reply.ids[-1:]
            if ids:
                runs.append(Run(ids, np.array(path)))
                computed.update(path[-len(ids) :])
            if len(path) == len(reply.ids):
                tips[reply] = path[-1]
        return sorted(runs, key=lambda run: run.path.tobytes()), tips

    def _make_room(self, tokens: int, later: Sequence[Reply]) -> bool:
        for reply in reversed(later):
            if self._cache.has_room(tokens):
                break
            self.release(reply)
        return self._cache.has_room(tokens)

    def _compute(self, runs: Sequence[Run], wanted: set[int]) -> dict[int, Tensor]:
        device, dtype = self._model.device, self._model.dtype

        def tensor(parts: Sequence[Indices | Sequence[int]]) -> Tensor:
            return torch.from_numpy(np.concatenate(parts, dtype=np.int64)).to(device)

        slots, layers = tensor([run.slots for run in runs]), count()
        blocks = plan_blocks(runs, device, dtype)

        def attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            pool = self._store(next(layers), slots, key, value)
            queries = zip(blocks, query.split([block.queries for block in blocks], dim=2), strict=True)
            return torch.cat([block.attend(part, *pool, scale) for block, part in queries], dim=2)

        rows = {slot: row for row, slot in enumerate(slots.tolist()) if slot in wanted}
        logits = self._model(
            input_ids=tensor([run.ids for run in runs])[None],
            position_ids=tensor([run.positions for run in runs])[None],
            tree_plan=attention,
            logits_to_keep=torch.tensor(list(rows.values()), dtype=torch.int64, device=device),
            use_cache=False,
        ).logits[0]
        # A view would keep the whole pass's logits alive in the cache.
        return {slot: row.to(torch.float32, copy=True) for slot, row in zip(rows, logits, strict=True)}

    def _store(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer == len(self._pool):
            # Memory is touched only as it fills. Slots are first used in order, so no block reads an unwritten one.
            keys, values = (new.new_empty(1, new.shape[1], self._cache.capacity, new.shape[3]) for new in (key, value))
            self._pool.append((keys, values))
        keys, values = self._pool[layer]
        return keys.index_copy_(2, slots, key), values.index_copy_(2, slots, value)
