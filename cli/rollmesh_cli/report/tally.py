"""One pass over a run's rollouts. It keeps a little for each task, step and cause, and nothing for each rollout."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rollmesh.client import Rollout
from rollmesh.client.views import rollout_outcome
from rollmesh.rewards.worth import OnFailure, RewardTotals, passes_at


@dataclass(frozen=True, slots=True)
class CountedRollout:
    rollout: Rollout
    beside: RewardTotals
    """Its step's or its validation's rollouts. A failure's worth is known once they have all been added."""

    @property
    def step(self) -> int:
        return self.rollout.step or 0

    @property
    def reward(self) -> float:
        return self.beside.worth(rollout_outcome(self.rollout)) or 0.0

    @property
    def rank(self) -> tuple[bool, float]:
        return self.rollout.reward is not None, self.rollout.reward or 0.0


@dataclass(slots=True)
class TaskRecord:
    first: CountedRollout
    """The first rollout that counts of the earliest step that ran the task."""
    last: CountedRollout
    """The first of the latest step, so that neither is picked for its reward."""
    best: CountedRollout
    tries: int = 0

    @property
    def gain(self) -> float:
        return self.last.reward - self.first.reward


@dataclass
class Tally:
    on_failure: OnFailure = "worst"
    rescored_at: Mapping[str, int] = field(default_factory=dict)
    """By validation set, the step at which its scoring last changed. Tasks are compared only after it."""
    states: Counter[str] = field(default_factory=Counter)
    retried: int = 0
    causes: Counter[str] = field(default_factory=Counter)
    examples: dict[str, Rollout] = field(default_factory=dict)
    tasks: dict[tuple[str, int], TaskRecord] = field(default_factory=dict)
    _steps: dict[tuple[str, int], RewardTotals] = field(default_factory=dict)

    @classmethod
    def of(
        cls, rollouts: Iterable[Rollout], on_failure: OnFailure, rescored_at: Mapping[str, int] | None = None
    ) -> "Tally":
        tally = cls(on_failure, rescored_at or {})
        for rollout in rollouts:
            tally._add(rollout)
        return tally

    def lines(self) -> list[dict[str, Any]]:
        """What the run's own files would say of each step's reward."""
        return [
            {"split": split, "step": step, "reward": of.mean, "counted": of.counted, "rollouts": of.rollouts}
            for (split, step), of in sorted(self._steps.items())
        ]

    def never_solved(self, solved: float) -> list[TaskRecord]:
        """The most tried come first."""
        found = (task for task in self.tasks.values() if not passes_at(solved, rollout_outcome(task.best.rollout)))
        return sorted(found, key=lambda task: (-task.tries, task.best.reward))

    def compared(self) -> list[TaskRecord]:
        """The validation tasks that ran in two steps, or else such training tasks, from the greatest gain down."""
        twice = [task for task in self.tasks.values() if task.first.step != task.last.step]
        held_out = [task for task in twice if task.first.rollout.split != "train"]
        return sorted(held_out or twice, key=lambda task: -task.gain)

    def _add(self, rollout: Rollout) -> None:
        self.states[rollout.state.lower()] += 1
        self.retried += max(rollout.attempts - 1, 0)
        if rollout.cause and rollout.reward is None:
            self.causes[rollout.cause] += 1
            self.examples[rollout.cause] = rollout
        if rollout.step is None:
            return
        totals = self._steps.setdefault((rollout.split, rollout.step), RewardTotals(self.on_failure))
        totals.add(outcome := rollout_outcome(rollout))
        if totals.worth(outcome) is None or rollout.step <= self.rescored_at.get(rollout.split, -1):
            return
        one = CountedRollout(rollout, totals)
        task = self.tasks.setdefault((rollout.split, rollout.task_index), TaskRecord(one, one, one))
        task.tries += 1
        if one.step < task.first.step:
            task.first = one
        if one.step > task.last.step:
            task.last = one
        if one.rank >= task.best.rank:
            task.best = one
