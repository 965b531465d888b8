"""What an admin has asked of the run."""

import asyncio

from rollmesh.runtime.waiting import Changes
from rollmesh.v1 import learner_pb2 as pb


class Controls:
    def __init__(self) -> None:
        self.paused = False
        self.checkpoint_wanted = False
        self.stop = asyncio.Event()
        self.changes = Changes()

    def take(self, action: pb.Action.ValueType) -> None:
        if action in (pb.ACTION_PAUSE, pb.ACTION_CONTINUE):
            self.paused = action == pb.ACTION_PAUSE
        elif action == pb.ACTION_CHECKPOINT:
            self.checkpoint_wanted = True
        elif action == pb.ACTION_STOP:
            self.stop.set()
        self.changes.announce()
