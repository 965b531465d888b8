"""The one shape that every kind of grader is given, and what counts as a score."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

from rollmesh import limits
from rollmesh.graders.transcript import Transcript


@dataclass(frozen=True)
class Scorer:
    call: Callable[[dict[str, Any], Any, Transcript | None], Any]
    """Returns what the grader does, or an awaitable of that."""
    needs_rollout: bool = False
    is_async: bool = False
    may_abstain: bool = False
    """Whether None means that this part does not apply, as in TRL, rather than that the rollout is not scored."""
    style: str = "rollmesh"
    """How it is called. The styles `trl` and `verl` want a `TrainerTranscript`."""


class BadRewardError(ValueError):
    """A grader returned something that can't be trained on."""


def read_score(result: Any) -> tuple[float | None, dict[str, float]]:
    """A grader's score, and the other numbers that it reported if it returned a mapping."""
    if not isinstance(result, Mapping):
        return _score(result), {}
    if "score" not in result:
        raise BadRewardError(f"returned a mapping with no 'score': {result!r:.200}")
    numbers = {str(key): _number(value) for key, value in result.items() if key != "score"}
    return _score(result["score"]), {key: number for key, number in numbers.items() if number is not None}


def _score(value: Any) -> float | None:
    number = _number(value)
    if number is None and value is not None:
        raise BadRewardError(f"returned {value!r:.200}, which is not a finite number within ±1e12")
    return number


def _number(value: Any) -> float | None:
    if getattr(value, "shape", None) == ():  # a scalar of NumPy or torch
        value = value.item()
    try:
        return float(value) if isinstance(value, Real | Decimal) and abs(float(value)) <= limits.REWARD else None
    except (OverflowError, ValueError):
        return None
