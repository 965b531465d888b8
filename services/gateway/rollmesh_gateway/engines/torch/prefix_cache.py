"""Which slot of the key-value pool holds which prefix."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

_ROOT = -1
_LOGITS_BYTES = 64 << 20
# Choosing what to evict sorts the whole pool, so one choice frees this share of it.
_EVICTION_SHARE = 1 / 16

CountTokens = Callable[[str, int], None]
"""Is told how many tokens were a `hit` or a `miss`."""


def uncounted(result: str, tokens: int) -> None:
    pass


class PrefixCache:
    """A token trie with a slot for each node. A path is the list of a sequence's slots, which stay while it is held."""

    def __init__(self, capacity: int, count: CountTokens, on_evict: Callable[[int], None]) -> None:
        self._on_evict = on_evict
        self._count = count
        self.capacity = capacity
        self._children: dict[tuple[int, int], int] = {}
        self._edges: dict[int, tuple[int, int]] = {}
        self._free = list(range(capacity))[::-1]
        self._holders = np.zeros(capacity, np.int32)
        self._depth = np.zeros(capacity, np.int32)
        self._last_used = np.zeros(capacity, np.int64)
        self._clock = 0
        self._logits: OrderedDict[int, Tensor] = OrderedDict()

    def follow(self, path: list[int], ids: Sequence[int]) -> None:
        """Lengthen a path along `ids`, as far as they are cached."""
        start = len(path)
        slot = path[-1] if path else _ROOT
        for index in range(start, len(ids)):
            if (slot := self._children.get((slot, ids[index]), _ROOT)) == _ROOT:
                break
            path.append(slot)
        self._holders[path[start:]] += 1
        self._count("hit", len(path) - start)

    def has_room(self, count: int) -> bool:
        return count <= len(self._free) or count <= self.capacity - int(np.count_nonzero(self._holders))

    def grow(self, path: list[int], ids: Sequence[int]) -> None:
        """Lengthen a path by new tokens, for which there must be room. The caller fills their slots."""
        if len(ids) > len(self._free):
            self._evict(max(len(ids) - len(self._free), int(self.capacity * _EVICTION_SHARE)))
        self._count("miss", len(ids))
        for token in ids:
            slot, edge = self._free.pop(), (path[-1] if path else _ROOT, token)
            self._children[edge], self._edges[slot] = slot, edge
            self._holders[slot], self._depth[slot] = 1, len(path)
            path.append(slot)

    def release(self, path: list[int]) -> None:
        self._clock += 1
        self._holders[path] -= 1
        self._last_used[path] = self._clock

    def logits(self, slot: int) -> Tensor | None:
        """What the model predicted after a slot, if that was recent. A reply that retraces another needs no more."""
        if slot in self._logits:
            self._logits.move_to_end(slot)
        return self._logits.get(slot)

    def keep_logits(self, slot: int, logits: Tensor) -> None:
        self._logits[slot] = logits
        if len(self._logits) * logits.nbytes > _LOGITS_BYTES:
            self._logits.popitem(last=False)

    def _evict(self, count: int) -> None:
        """A node was used no earlier than its children, so this order never takes a parent before them."""
        used = np.fromiter(self._edges, np.int64)
        idle = used[self._holders[used] == 0]
        oldest = idle[np.lexsort((-self._depth[idle], self._last_used[idle]))[:count]]
        for slot in sorted(oldest.tolist(), reverse=True):
            del self._children[self._edges.pop(slot)]
            self._logits.pop(slot, None)
            self._on_evict(slot)
            self._free.append(slot)
