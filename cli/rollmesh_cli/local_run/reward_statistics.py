"""What an evaluation's rewards say: how sure their mean is, pass@k, and whether GRPO would have a signal."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import Any

import numpy as np

from rollmesh_learner.algorithm.advantage import differ

_CONFIDENCE = 0.95
_RESAMPLES = 2000


def describe_rewards(groups: Sequence[Sequence[float]], passes: Sequence[Sequence[bool]]) -> dict[str, Any]:
    """Each group holds what one task's rollouts count for, and `passes` whether each of them passed."""
    groups = [group for group in groups if group]
    several = [group for group in groups if len(group) > 1]
    most = max(map(len, passes), default=0)
    ks = sorted({2**power for power in range(most.bit_length())} | {most} - {0})
    return {
        "interval": interval(groups),
        "pass_at_k": {str(k): fmean(pass_at(k, task) for task in passes if len(task) >= k) for k in ks},
        "signal": fmean(map(differ, several)) if several else None,
    }


def pass_at(k: int, passed: Sequence[bool]) -> float:
    """The chance that k of these rollouts, drawn without replacement, hold a pass."""
    return 1 - math.comb(passed.count(False), k) / math.comb(len(passed), k)


def interval(groups: Sequence[Sequence[float]]) -> tuple[float, float] | None:
    """A 95% interval for the mean reward. Tasks are the unit, since one task's rollouts are not independent."""
    if len(groups) < 2:
        return None
    sums, counts = np.array([sum(group) for group in groups]), np.array([len(group) for group in groups])
    if set(sums / counts) <= {0, 1} and len(set(counts)) == 1:
        return _wilson(float(sums.sum() / counts.sum()), len(groups))
    dice = np.random.default_rng(0)
    draws = (dice.integers(len(groups), size=len(groups)) for _ in range(_RESAMPLES))
    means = [sums[draw].sum() / counts[draw].sum() for draw in draws]
    low, high = np.quantile(means, [(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2])
    return float(low), float(high)


def _wilson(share: float, count: int) -> tuple[float, float]:
    """Unlike resampling, this does not claim certainty when every task passed, or none."""
    spread = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2) ** 2 / count
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return max(0.0, centre - half), min(1.0, centre + half)
