"""Sharing a batch's trees out among ranks. They meet at every layer, so a round takes as long as its largest tree."""

import math
from collections.abc import Sequence

from rollmesh_learner.algorithm.prefix_tree import PrefixTree, micro_batches
from rollmesh_learner.algorithm.types import Trajectory

Share = list[PrefixTree | None]
"""One rank's tree in each round. A rank with none must still join in the round."""

_PRECISION = 1.02


def even_trees(trajectories: Sequence[Trajectory], token_budget: int, ranks: int) -> list[PrefixTree]:
    """Trees that take no more rounds than the budget's own would, with the largest as small as can be."""
    trees = micro_batches(trajectories, token_budget)
    places = math.ceil(len(trees) / ranks) * ranks
    too_small, enough = sum(map(len, trees)) // places - 1, max(map(len, trees))
    while ranks > 1 and enough > too_small * _PRECISION + 1:
        budget = (too_small + enough) // 2
        if len(smaller := micro_batches(trajectories, budget)) <= places:
            trees, enough = smaller, budget
        else:
            too_small = budget
    return trees


def deal(trees: Sequence[PrefixTree], ranks: int) -> list[Share]:
    """Each rank's share. Trees of like size run in the same round."""
    ordered: Share = [*sorted(trees, key=len, reverse=True), *[None] * (-len(trees) % ranks)]
    return [ordered[rank::ranks] for rank in range(ranks)]
