"""Reading the lines of metrics.jsonl and validation.jsonl, whichever release wrote them."""

from collections.abc import Mapping, Sequence

from rollmesh.json_types import Json
from rollmesh.v1.learner_pb2 import Validation


def counted(line: Json) -> int:
    """How many rollouts the line's `reward` covers. Lines with no `counted` left the agent's failures out."""
    return int(line["counted" if "counted" in line else "scored"])


def comparable(validations: Sequence[Json], baselines: Mapping[str, int] | None = None) -> list[Json]:
    """The lines of each set that were scored alike: under these baselines, or else under its last line's."""
    if baselines is None:
        baselines = {line["split"]: line.get("baseline", 0) for line in validations}
    return [line for line in validations if line.get("baseline", 0) == baselines.get(line["split"])]


def as_validation(line: Json) -> Validation:
    fields = {name: line[name] for name in ("split", "step", "reward", "rollouts", "failed")}
    return Validation(**fields, counted=counted(line))
