"""Reading the lines of metrics.jsonl and validation.jsonl, whichever release wrote them."""

from rollmesh.json_types import Json
from rollmesh.v1.learner_pb2 import Validation


def counted(line: Json) -> int:
    """How many rollouts the line's `reward` covers. Lines with no `counted` left the agent's failures out."""
    return int(line["counted" if "counted" in line else "scored"])


def as_validation(line: Json) -> Validation:
    fields = {name: line[name] for name in ("split", "step", "reward", "rollouts", "failed")}
    return Validation(**fields, counted=counted(line))
