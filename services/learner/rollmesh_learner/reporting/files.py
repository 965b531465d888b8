"""What a run writes about itself: metrics.jsonl, validation.jsonl, TensorBoard's files and summary.json."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from rollmesh.run.folder import RunFolder, flush_to_disk, write_json, write_text
from rollmesh.v1.scheduler_pb2 import GetRunResponse

Line = dict[str, Any]
METRICS = "metrics.jsonl"
VALIDATION = "validation.jsonl"


class RunFiles:
    def __init__(self, folder: RunFolder, step: int) -> None:
        """Go on after a step. What a crash left of later ones is dropped."""
        self._folder = folder
        for name in (METRICS, VALIDATION):
            kept = (line for line in folder.lines(name) if line["step"] <= step)
            write_text(folder / name, "".join(f"{json.dumps(line)}\n" for line in kept))
        self.validations = folder.lines(VALIDATION)
        # The usual `SummaryWriter`s import torch, which `eval` and the dummy back end have no use for.
        self._board = EventFileWriter(str(folder / "tensorboard"), flush_secs=10)
        # TensorBoard drops what it has from the step of a START on.
        self._board.add_event(Event(wall_time=time.time(), step=step + 1, session_log={"status": SessionLog.START}))

    def step(self, line: Line) -> None:
        self._append(METRICS, "train", line)

    def validation(self, line: Line) -> None:
        self.validations.append(line)
        self._append(VALIDATION, f"val/{line['split']}", line)

    def has_validation(self, split: str, step: int) -> bool:
        return any(line["split"] == split and line["step"] == step for line in self.validations)

    def validation_scores(self) -> dict[int, float]:
        """By step, the mean over the sets."""
        rewards = defaultdict(list)
        for line in self.validations:
            if line["reward"] is not None:
                rewards[line["step"]].append(line["reward"])
        return {step: fmean(values) for step, values in rewards.items()}

    def summarise(self, counts: GetRunResponse, **fields: Any) -> None:
        val: dict[str, Line] = {}
        for line in self.validations:
            val.setdefault(line["split"], {"first": line["reward"]})["last"] = line["reward"]
        rollouts = {state: counts.rollouts[state] for state in ("succeeded", "failed", "cancelled")}
        write_json(
            self._folder / "summary.json", fields | {"val": val, "rollouts": rollouts | {"retried": counts.retried}}
        )

    def close(self) -> None:
        self._board.close()

    def _append(self, name: str, prefix: str, line: Line) -> None:
        with (self._folder / name).open("a") as stream:
            stream.write(f"{json.dumps(line)}\n")
        # A checkpoint must never be ahead of its metrics.
        flush_to_disk(self._folder / name)
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars(prefix, line)]
        self._board.add_event(Event(wall_time=time.time(), step=line["step"], summary={"value": values}))


def scalars(prefix: str, values: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from scalars(f"{prefix}/{name}", value)
        elif isinstance(value, int | float) and name != "step":
            yield f"{prefix}/{name}", float(value)
