"""What there is to say of one step. A new metric of a step is one more key in `StepReport.line`."""

from dataclasses import dataclass
from functools import cached_property

from rollmesh.rewards.worth import OnFailure
from rollmesh_learner.algorithm.types import Batch, Update
from rollmesh_learner.reporting.files import Line
from rollmesh_learner.reporting.rewards import Scores
from rollmesh_learner.rollouts.task_queue import Collected


@dataclass(frozen=True)
class StepReport:
    step: int
    collected: Collected
    batch: Batch
    update: Update
    seconds: float
    epoch: float
    on_failure: OnFailure

    @cached_property
    def scores(self) -> Scores:
        return Scores.of((rollout for group in self.collected.groups for rollout in group.rollouts), self.on_failure)

    def line(self) -> Line:
        """The step's line in metrics.jsonl, which TensorBoard and W&B get too."""
        batch, update = self.batch, self.update
        sampled = [sample for group in self.collected.groups for one in group.trajectories for sample in one.samples]
        kept = [sample for one in batch.trajectories for sample in one.samples]
        return {
            "step": self.step,
            **self.scores.as_json(),
            "seconds": self.seconds,
            "epoch": self.epoch,
            "updated": update.updated,
            "policy_version": batch.policy_version + update.updated,
            "logprob_gap": update.logprob_gap,
            "tokens_forwarded": update.tokens_forwarded,
            "tokens_flat": sum(len(sample.prompt_ids) + len(sample.completion_ids) for sample in kept),
            "tokens_sampled": sum(len(sample.completion_ids) for sample in sampled),
            "calls": len(sampled),
            "rollouts_trained": len(batch.trajectories),
            "staleness": max((batch.policy_version - sample.policy_version for sample in sampled), default=0),
            "stale_groups": self.collected.stale_groups,
            "learning_rate": batch.learning_rate,
            **update.metrics,
        }

    def why_no_signal(self) -> str:
        if self.batch.trajectories:
            return "the rollouts whose rewards differ made no model call"
        return self.scores.why_nothing_to_learn()
