"""What the learner trains on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

if TYPE_CHECKING:
    from rollmesh.records.calls import Tokens


@dataclass(frozen=True, slots=True)
class Sample:
    """One delivered call: its own prompt, and the tokens as they were sampled."""

    prompt_ids: Tokens
    completion_ids: Tokens
    logprobs: npt.NDArray[np.float32]
    """The sampler's, one for each completion token."""
    policy_version: int = 0
    """The oldest version that sampled any of it."""


@dataclass(frozen=True, slots=True)
class Trajectory:
    """A rollout's calls and its reward."""

    rollout_id: str
    samples: list[Sample]
    reward: float | None
    """None if the rollout was not scored."""
    agent_failed: bool = False
    advantage: float = 0.0

    @property
    def sampled_tokens(self) -> int:
        return sum(len(sample.completion_ids) for sample in self.samples)
