"""Which attempts a transaction ended. A transaction may be run again, so they are told only once it has committed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import sqlalchemy as sa

from rollmesh.v1 import scheduler_pb2 as pb
from rollmesh_scheduler.ledger.rows import Row

T = TypeVar("T")


@dataclass(frozen=True)
class EndedAttempt:
    attempt: Row
    """As it was while it ran."""
    result: pb.Result
    time: float
    retried: bool


def note(db: sa.Connection, finished: EndedAttempt) -> None:
    db.info.get(__name__, []).append(finished)


def noting(work: Callable[[sa.Connection], T], ended: list[EndedAttempt]) -> Callable[[sa.Connection], T]:
    """The same work, which also lists the attempts that it ended."""

    def run(db: sa.Connection) -> T:
        ended.clear()
        notes = db.info
        notes[__name__] = ended
        try:
            return work(db)
        finally:
            notes.pop(__name__, None)

    return run
