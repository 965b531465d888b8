"""TensorBoard's event files.

Its own writers will not do: the usual ones import torch, and `EventFileWriter` has a thread that dies of a full disk,
after which every write blocks for good.
"""

import io
import logging
import os
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

log = logging.getLogger(__name__)
_BACKLOG = 1000


class TensorBoardLog:
    def __init__(self, folder: Path, first_step: int) -> None:
        self._folder = folder
        self._file: Path | None = None
        self._unwritten: deque[Event] = deque(maxlen=_BACKLOG)
        # TensorBoard drops what it has from the step of a START on.
        self._add(Event(wall_time=time.time(), step=first_step, session_log={"status": SessionLog.START}))

    def scalars(self, step: int, values: Iterable[tuple[str, float]]) -> None:
        summary = {"value": [{"tag": tag, "simple_value": value} for tag, value in values]}
        self._add(Event(wall_time=time.time(), step=step, summary=summary))

    def _add(self, event: Event) -> None:
        """Never raises. What cannot be written goes with the next event, to a new file, as the old may be torn."""
        self._unwritten.append(event)
        header = [] if self._file else [Event(wall_time=time.time(), file_version="brain.Event:2")]
        records = RecordWriter(buffer := io.BytesIO())
        for one in (*header, *self._unwritten):
            records.write(one.SerializeToString())
        self._file = self._file or self._folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        try:
            self._folder.mkdir(exist_ok=True)
            with self._file.open("ab") as stream:
                stream.write(buffer.getvalue())
        except OSError as error:
            log.warning("TensorBoard's curves are behind: %s", error)
            self._file = None
        else:
            self._unwritten.clear()
