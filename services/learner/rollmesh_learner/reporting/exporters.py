"""Tells outside tools of each step and validation. None of them can hold training up, or stop it."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rollmesh.config import Config
from rollmesh.telemetry.collector import open_collector
from rollmesh_learner.algorithm.types import Trajectory
from rollmesh_learner.reporting.files import Line
from rollmesh_learner.reporting.progress import Progress
from rollmesh_learner.reporting.step_trace import step_spans
from rollmesh_learner.reporting.usage import measuring_usage
from rollmesh_learner.reporting.wandb_log import WandbLog
from rollmesh_learner.rollouts.client import Group, RolloutClient

if TYPE_CHECKING:
    from rollmesh.telemetry.exporter import Collector


@dataclass(frozen=True)
class Exporters:
    progress: Progress
    collector: "Collector | None"
    wandb: WandbLog | None

    def step(self, line: Line, groups: Sequence[Group], kept: Sequence[Trajectory]) -> None:
        used = [rollout for group in groups for rollout in group.rollouts]
        if self.collector:
            phases = list(self.progress.timeline)
            first = max(index for index, (name, _, _) in enumerate(phases) if name == "rollouts")
            for span in step_spans(line, phases[first:], used, kept):
                self.collector.send("learner", span)
        if self.wandb:
            self.wandb.step(line, used)

    def validation(self, line: Line) -> None:
        if self.wandb:
            self.wandb.validation(line)


@contextlib.asynccontextmanager
async def open_exporters(config: Config, rollouts: RolloutClient, progress: Progress) -> AsyncIterator[Exporters]:
    wandb = WandbLog(config, config.wandb, rollouts, progress.notify) if config.wandb else None
    with open_collector(config.run.dir.name) as collector:
        try:
            async with measuring_usage(config, rollouts.gateway, progress):
                yield Exporters(progress, collector, wandb)
        finally:
            if wandb:
                await wandb.close()
