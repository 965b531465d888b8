"""Where a run stands between two steps. It is saved in each checkpoint, and a resume goes on from it."""

from pydantic import BaseModel


class Slot(BaseModel):
    """A place in the stream of training tasks whose group is submitted, and not yet consumed."""

    position: int
    submitted_at: int
    """The step at whose start it was first submitted."""
    generation: int = 0
    """How often it has been queued again because its samples were too old."""


class RunState(BaseModel):
    step: int = 0
    next_position: int = 0
    """Every earlier position is pending, or was consumed exactly once."""
    pending: list[Slot] = []
    policy_version: int = 0
    lineage: list[str] = ["base"]
    """The IDs of the latest weights that led to the current ones, which come last."""
    engine_dtype: str = ""
    idle_steps: int = 0
    seconds: dict[str, float] = {}
