"""Curves and sample conversations for Weights & Biases. Its client runs on a thread, beside training."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from rollmesh.config import Config
from rollmesh.config.monitoring import WandbConfig
from rollmesh.errors import describe
from rollmesh.records.calls import last_conversation, read_calls, trainable
from rollmesh.records.text import message_text
from rollmesh.run.folder import RunFolder
from rollmesh.v1 import scheduler_pb2 as pb
from rollmesh_learner.reporting.files import Line, scalars
from rollmesh_learner.rollouts.client import RolloutClient

_BACKLOG = 1000
_SECONDS_TO_CLOSE = 60
_LONGEST_CONVERSATION = 20_000
_COLUMNS = ["step", "rollout", "task", "reward", "conversation"]
# The other sections may hold keys and addresses.
_SHARED_SETTINGS: Any = {"model": {"name"}, "train": True, "algorithm": True, "eval": True}


class WandbLog:
    def __init__(self, config: Config, settings: WandbConfig, rollouts: RolloutClient, notify: Callable[[str], None]):
        self._config = config
        self._settings = settings
        self._rollouts = rollouts
        self._notify = notify
        self._queue: asyncio.Queue[tuple[str, Line, list[pb.Rollout]] | None] = asyncio.Queue()
        self._task = asyncio.create_task(self._work())

    def step(self, line: Line, used: Sequence[pb.Rollout]) -> None:
        due = line["step"] == 1 or line["step"] % self._settings.conversations_every == 0
        self._put("train", line, _spread(used, self._settings.conversations) if due else [])

    def validation(self, line: Line) -> None:
        self._put(f"val/{line['split']}", line, [])

    async def close(self) -> None:
        self._queue.put_nowait(None)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._task, _SECONDS_TO_CLOSE)

    def _put(self, prefix: str, line: Line, samples: list[pb.Rollout]) -> None:
        if self._queue.qsize() < _BACKLOG and not self._task.done():
            self._queue.put_nowait((prefix, line, samples))

    async def _work(self) -> None:
        try:
            run = await asyncio.to_thread(self._start)
            while entry := await self._queue.get():
                prefix, line, samples = entry
                rows = await self._rows(line["step"], samples) if samples else []
                await asyncio.to_thread(_log, run, dict(scalars(prefix, line)) | {"step": line["step"]}, rows)
            await asyncio.to_thread(run.finish)
        except Exception as error:  # W&B has many exceptions of its own
            self._notify(f"Weights & Biases gets no more of this run, which goes on: {describe(error)}")

    def _start(self) -> Any:
        import wandb

        folder = self._config.run.dir
        run = wandb.init(
            project=self._settings.project,
            entity=self._settings.entity,
            name=self._settings.name or folder.name,
            id=RunFolder(self._config.run.dir).open(),
            resume="allow",
            dir=folder,
            config=self._config.model_dump(mode="json", include=_SHARED_SETTINGS),
            settings=wandb.Settings(console="off", save_code=False, disable_git=True, x_disable_meta=True),
        )
        # W&B's own step cannot go back, as a resumed run's does.
        run.define_metric("*", step_metric="step")
        return run

    async def _rows(self, step: int, samples: list[pb.Rollout]) -> list[list[Any]]:
        records = await read_calls(self._rollouts.gateway, [rollout.attempt_id for rollout in samples])
        rows = []
        for rollout in samples:
            calls = records[rollout.attempt_id]
            messages = last_conversation(calls, trainable(calls, rollout.call_spans))
            text = "\n\n".join(f"{message.get('role')}: {message_text(message)}" for message in messages)
            rows.append([step, rollout.id, rollout.task_index, rollout.result.reward, text[-_LONGEST_CONVERSATION:]])
        return rows


def _log(run: Any, values: dict[str, Any], rows: list[list[Any]]) -> None:
    import wandb

    run.log(values | ({"conversations": wandb.Table(columns=list(_COLUMNS), data=rows)} if rows else {}))


def _spread(used: Sequence[pb.Rollout], count: int) -> list[pb.Rollout]:
    """Scored rollouts, evenly from the worst to the best."""
    ranked = sorted((one for one in used if one.result.HasField("reward")), key=lambda one: one.result.reward)
    count = min(count, len(ranked))
    return [ranked[index * (len(ranked) - 1) // max(count - 1, 1)] for index in range(count)]
