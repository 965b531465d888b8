"""The reward that an agent posts for itself."""

from typing import Any

from rollmesh import limits


def posted_reward(data: Any) -> float:
    """The number in a reward event's parsed JSON, which cannot spell NaN or infinity. Raises ValueError without one."""
    value = data.get("value") if isinstance(data, dict) else None
    if not isinstance(value, int | float) or abs(value) > limits.REWARD:
        raise ValueError(f'a reward\'s data must be like {{"value": 1.0}}, a number within ±1e12, not {data!r:.100}')
    return float(value)
