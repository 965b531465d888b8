"""What a run writes about itself: metrics.jsonl, validation.jsonl, TensorBoard's files and summary.json."""

import json
import time
from collections.abc import Iterator, Mapping
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from rollmesh.run.folder import RunFolder, flush_to_disk, write_json, write_text
from rollmesh.run.lines import counted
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

    def never_scored(self) -> Line | None:
        """The last step's line, if no rollout of any step was scored."""
        lines = self._folder.lines(METRICS)
        return lines[-1] if lines and not any(line["scored"] for line in lines) else None

    def has_validation(self, split: str, step: int) -> bool:
        return any(line["split"] == split and line["step"] == step for line in self.validations)

    def summarise(self, counts: GetRunResponse, **fields: Any) -> None:
        val: dict[str, Line] = {}
        coverage: dict[str, Line] = {}
        for line in self.validations:
            val.setdefault(line["split"], {"first": line["reward"]})["last"] = line["reward"]
            covered = {"counted": counted(line), "rollouts": line["rollouts"]}
            coverage.setdefault(line["split"], {"first": covered})["last"] = covered
        rollouts = {state: counts.rollouts[state] for state in ("succeeded", "failed", "cancelled")}
        totals = {"val": val, "val_coverage": coverage, "rollouts": rollouts | {"retried": counts.retried}}
        write_json(self._folder / "summary.json", fields | totals)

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
