"""What a set of final rollouts comes to."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rollmesh.rewards.faults import outcome_of
from rollmesh.rewards.worth import NoReward, OnFailure, RewardTotals
from rollmesh.v1 import scheduler_pb2 as pb

_GRADER_ERRORS = ("grader_error", "grader_timeout", "bad_reward")


@dataclass
class Scores:
    """Those of one step, or of one validation of a set."""

    totals: RewardTotals
    failed: int = 0
    rewards: list[float] = field(default_factory=list)
    parts: dict[str, list[float]] = field(default_factory=dict)
    causes: Counter[str] = field(default_factory=Counter)
    examples: dict[str, pb.Rollout] = field(default_factory=dict)

    @classmethod
    def of(cls, rollouts: Iterable[pb.Rollout], on_failure: OnFailure) -> "Scores":
        scores = cls(RewardTotals(on_failure))
        scores.add(rollouts)
        return scores

    def add(self, rollouts: Iterable[pb.Rollout]) -> None:
        for rollout in rollouts:
            result = rollout.result
            self.totals.add(outcome_of(result))
            self.failed += rollout.state == pb.ROLLOUT_STATE_FAILED
            if result.HasField("reward"):
                self.rewards.append(result.reward)
                for name, value in result.reward_parts.items():
                    self.parts.setdefault(name, []).append(value)
            else:
                self.causes[result.cause] += 1
                self.examples.setdefault(result.cause, rollout)

    def as_json(self) -> dict[str, Any]:
        return {
            "reward": self.totals.mean,
            "reward_parts": {name: fmean(values) for name, values in sorted(self.parts.items())},
            "scored_reward": fmean(self.rewards) if self.rewards else None,
            "reward_floor": self.totals.floor,
            "rollouts": self.totals.rollouts,
            "counted": self.totals.counted,
            "scored": self.totals.scored,
            "failed": self.failed,
            "lost": self.totals.without[NoReward.LOST],
            "no_reward_by_cause": dict(self.causes),
        }

    def problems(self) -> list[str]:
        """A sentence for each cause for which rollouts have no reward, with an example to look at."""
        return [
            f"{self.causes[cause]} of {self.totals.rollouts} rollouts have no reward ({cause}), such as {example.id} "
            f"on {example.split} task {example.task_index}: {example.result.error}{_advice(example.result)}"
            for cause, example in self.examples.items()
        ]

    def why_nothing_to_learn(self) -> str:
        if not self.rewards:
            return "no rollout was scored"
        if min(self.rewards) == max(self.rewards):
            return (
                f"every reward was {self.rewards[0]:g}. GRPO learns from differences between rollouts of one task: "
                "check the grader, or use tasks that the model sometimes solves and sometimes does not"
            )
        return "within each group, the rewards were the same. Try a larger train.group_size or a graded reward"


def _advice(result: pb.Result) -> str:
    if result.cause not in _GRADER_ERRORS or result.penalized:
        return ""
    return (
        "\nThey are left out of training and of the mean. If the agent's output is what breaks the grader, set "
        "`on_error: worst` on that grader, or such outputs escape their penalty."
    )
