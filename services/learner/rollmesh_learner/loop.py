"""The training loop."""

import time
from typing import Any

from rollmesh.errors import RollmeshError
from rollmesh_learner.algorithm.advantage import with_advantages
from rollmesh_learner.algorithm.lr_schedule import learning_rate
from rollmesh_learner.backends.base import Batch, Update
from rollmesh_learner.reporting.rewards import Scores
from rollmesh_learner.rollouts.task_queue import Collected, TaskQueue
from rollmesh_learner.run.lifecycle import Run
from rollmesh_learner.weights.publisher import WeightPublisher

_DEFAULT_IDLE_STEPS = 20


async def train(run: Run, task_queue: TaskQueue, policy: WeightPublisher) -> None:
    total_steps = task_queue.total_steps
    run.progress.set(total_steps=total_steps)
    await run.between_steps(last=run.state.step >= total_steps)
    for step in range(run.state.step + 1, total_steps + 1):
        started = time.monotonic()
        with run.progress.phase("rollouts"):
            collected = await run.unless_stopped(task_queue.collect(step))
        task_queue.advance(collected.groups)
        kept = with_advantages([group.trajectories for group in collected.groups], run.config)
        batch = Batch(kept, run.state.policy_version, learning_rate(run.config, step, total_steps))
        update = Update(updated=False)
        if _has_signal(batch):
            with run.progress.phase("training"):
                async with policy.changing():
                    update = await run.backend.train(batch)
            policy.check_gap(update.logprob_gap)
            with run.progress.phase("publishing"):
                await (policy.advance() if update.updated else policy.publish())
        run.state.step = step
        scores = Scores.of(rollout for group in collected.groups for rollout in group.rollouts)
        timing = {"seconds": time.monotonic() - started, "epoch": task_queue.epochs_done}
        line = {"step": step, **scores.as_json(), **timing, **_metrics(collected, batch, update)}
        _record(run, scores, line)
        run.exporters.step(line, collected.groups, kept)
        diagnosis = _diagnose(run, scores, batch)
        await run.between_steps(last=step == total_steps or bool(diagnosis))
        if diagnosis and step < total_steps:
            await run.finish(complete=False)
            raise RollmeshError(diagnosis)


def _has_signal(batch: Batch) -> bool:
    return any(trajectory.advantage and trajectory.samples for trajectory in batch.trajectories)


def _metrics(collected: Collected, batch: Batch, update: Update) -> dict[str, Any]:
    sampled = [sample for group in collected.groups for one in group.trajectories for sample in one.samples]
    kept = [sample for one in batch.trajectories for sample in one.samples]
    return {
        "updated": update.updated,
        "policy_version": batch.policy_version + update.updated,
        "logprob_gap": update.logprob_gap,
        "tokens_forwarded": update.tokens_forwarded,
        "tokens_flat": sum(len(sample.prompt_ids) + len(sample.completion_ids) for sample in kept),
        "tokens_sampled": sum(len(sample.completion_ids) for sample in sampled),
        "calls": len(sampled),
        "rollouts_trained": len(batch.trajectories),
        "staleness": max((batch.policy_version - sample.policy_version for sample in sampled), default=0),
        "stale_groups": collected.stale_groups,
        "learning_rate": batch.learning_rate,
        **update.metrics,
    }


def _record(run: Run, scores: Scores, line: dict[str, Any]) -> None:
    run.files.step(line)
    run.progress.now.policy_version = run.state.policy_version
    run.progress.stepped(line)
    for problem in scores.problems():
        run.progress.notify(problem)


def _diagnose(run: Run, scores: Scores, batch: Batch) -> str | None:
    """Count the steps in a row that taught nothing. Returns why the run should stop, if there are too many."""
    run.state.idle_steps = idle = 0 if _has_signal(batch) else run.state.idle_steps + 1
    limit = run.config.train.max_idle_steps or (_DEFAULT_IDLE_STEPS if run.backend.dtype else None)
    if not idle:
        return None
    cause = (
        "the rollouts whose rewards differ made no model call" if batch.trajectories else scores.why_nothing_to_learn()
    )
    if limit and idle >= limit:
        return f"nothing to learn from in {idle} steps in a row (train.max_idle_steps). In the last, {cause}."
    if idle == 3 < run.state.step or idle == run.state.step == 1:
        run.progress.notify(f"no update in step {run.state.step}: {cause}")
    return None
