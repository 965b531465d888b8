"""The stream of training tasks: what is submitted when, and which groups each step takes."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from rollmesh.config.train import TrainConfig
from rollmesh.datasets import Tasks
from rollmesh.v1 import scheduler_pb2 as pb
from rollmesh_learner.reporting.progress import Progress
from rollmesh_learner.rollouts.client import Group, RolloutClient
from rollmesh_learner.run.state import RunState, Slot


@dataclass(frozen=True)
class Collected:
    groups: list[Group]
    stale_groups: int
    """How many were dropped as too old, and run again."""


class TaskQueue:
    """Keeps `max_staleness + 1` steps' worth of groups in flight, and always serves the earliest submitted first.

    So a slow group has that many steps to finish in, and is then waited for. None grows too old, and none starves.
    """

    def __init__(self, config: TrainConfig, tasks: Tasks, rollouts: RolloutClient, state: RunState, progress: Progress):
        self._config = config
        self._tasks = tasks
        self._rollouts = rollouts
        self._state = state
        self._progress = progress
        self._group_ids: dict[int, str] = {}

    @property
    def total_steps(self) -> int:
        return self._config.steps or self._state.step + math.ceil(self._tasks_left() / self._config.tasks_per_step)

    @property
    def epochs_done(self) -> float:
        return (self._state.next_position - len(self._state.pending)) / len(self._tasks)

    async def collect(self, step: int) -> Collected:
        """A step's groups, marked as consumed in the ledger. Until `advance`, the run can stop and lose nothing."""
        await self._top_up()
        wanted = min(self._config.tasks_per_step, self._tasks_left())
        cutoff = self._state.pending[wanted - 1].submitted_at
        overdue = [slot for slot in self._state.pending if slot.submitted_at < cutoff]
        due = [slot for slot in self._state.pending if slot.submitted_at == cutoff]
        stale = 0
        while True:
            first = await self._gather(overdue, len(overdue), wanted)
            rest = await self._gather(due, wanted - len(overdue), wanted)
            groups, stale = first.groups + rest.groups, stale + first.stale_groups + rest.stale_groups
            if await self._rollouts.consume([rollout for group in groups for rollout in group.rollouts], step):
                return Collected(groups, stale)

    def advance(self, groups: list[Group]) -> None:
        taken = {group.id for group in groups}
        self._state.pending = [slot for slot in self._state.pending if self._group_ids[slot.position] not in taken]
        self._group_ids = {position: group for position, group in self._group_ids.items() if group not in taken}

    def _tasks_left(self) -> int:
        if self._config.steps:
            return (self._config.steps - self._state.step) * self._config.tasks_per_step
        consumed = self._state.next_position - len(self._state.pending)
        return max(0, (self._config.epochs or 1) * len(self._tasks) - consumed)

    async def _top_up(self) -> None:
        state = self._state
        window = min((self._config.max_staleness + 1) * self._config.tasks_per_step, self._tasks_left())
        while len(state.pending) < window:
            state.pending.append(Slot(position=state.next_position, submitted_at=state.step + 1))
            state.next_position += 1
        await self._submit([slot for slot in state.pending if slot.position not in self._group_ids])

    async def _submit(self, slots: list[Slot]) -> None:
        groups = [self._group(slot) for slot in slots]
        await self._rollouts.submit(groups)
        self._group_ids |= {slot.position: group.id for slot, group in zip(slots, groups, strict=True)}

    def _group(self, slot: Slot) -> pb.Group:
        config = self._config
        epoch, index = divmod(slot.position, len(self._tasks))
        index = int(_order(config.seed, epoch, len(self._tasks))[index]) if config.shuffle else index
        key, seed = f"{slot.position}/{slot.generation}", f"{config.seed}/{slot.position}"
        return self._rollouts.group(key, "train", index, self._tasks[index], config.group_size, seed)

    async def _gather(self, slots: list[Slot], count: int, wanted: int) -> Collected:
        """The first `count` of these slots to have a complete and fresh group, in the stream's order."""
        ready: dict[int, Group] = {}
        stale = 0
        while len(ready) < count:
            waiting = {self._group_ids[slot.position]: slot for slot in slots if slot.position not in ready}
            complete = await self._rollouts.wait(waiting)
            async for group in self._rollouts.with_tokens(dict(list(complete.items())[: count - len(ready)])):
                fresh = group.policy_ids <= set(self._state.lineage[-1 - self._config.max_staleness :])
                if fresh and not group.pruned:
                    ready[waiting[group.id].position] = group
                else:
                    stale += 1
                    await self._requeue(waiting[group.id])
            self._progress.count(len(ready) * self._config.group_size, wanted * self._config.group_size)
        return Collected([ready[position] for position in sorted(ready)], stale)

    async def _requeue(self, slot: Slot) -> None:
        slot.generation += 1
        del self._group_ids[slot.position]
        await self._submit([slot])


@functools.lru_cache(2)
def _order(seed: int, epoch: int, size: int) -> npt.NDArray[np.int64]:
    # Unlike numpy's newer generators, this one is promised never to change, so a run can resume after an upgrade.
    return np.random.RandomState([seed % 2**32, epoch]).permutation(size)
