"""Sharing a batch's trees out among ranks. They meet at every layer, so a round takes as long as its largest tree."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rollmesh_learner.algorithm.call_trie import CallTrie
from rollmesh_learner.algorithm.prefix_tree import MicroBatches, PrefixTree, cut
from rollmesh_learner.algorithm.types import Trajectory

_PRECISION = 1.02


@dataclass(frozen=True)
class Share:
    """One rank's tree in each round, which the rank grows itself. A rank with none must still join in the round."""

    trees: MicroBatches
    rounds: int

    def __len__(self) -> int:
        return self.rounds

    def __iter__(self) -> Iterator[PrefixTree | None]:
        return itertools.chain(self.trees, [None] * (self.rounds - len(self.trees)))


def even_trees(trajectories: Sequence[Trajectory], token_budget: int, ranks: int) -> MicroBatches:
    """Trees that take no more rounds than the budget's own would, with the largest as small as can be."""
    trie = CallTrie.of(trajectories)
    trees = cut(trie, token_budget)
    places = math.ceil(len(trees) / ranks) * ranks
    too_small, enough = sum(trees.sizes) // places - 1, max(trees.sizes)
    while ranks > 1 and enough > too_small * _PRECISION + 1:
        budget = (too_small + enough) // 2
        if len(smaller := cut(trie, budget)) <= places:
            trees, enough = smaller, budget
        else:
            too_small = budget
    return trees


def deal(trees: MicroBatches, ranks: int) -> list[Share]:
    """Each rank's share. Trees of like size run in the same round."""
    ordered = sorted(range(len(trees)), key=trees.sizes.__getitem__, reverse=True)
    return [Share(trees.select(ordered[rank::ranks]), math.ceil(len(trees) / ranks)) for rank in range(ranks)]
