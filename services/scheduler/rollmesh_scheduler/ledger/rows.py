"""Finding a ledger row that a request names, or refusing the request."""

from enum import IntEnum
from typing import Any

import grpc
import sqlalchemy as sa

from rollmesh.rpc.client import RefusalError
from rollmesh_scheduler.ledger.tables import attempts, groups, rollouts

Row = sa.Row[Any]


class Phase(IntEnum):
    """An attempt only moves forward. Its lease holds up to SEALED, and that is the fence."""

    RUNNING = 1
    CLOSED = 2
    """The agent has ended, so its events and spans are refused."""
    SEALED = 3
    LOST = 4
    """Over without having been sealed. The gateway has yet to be told."""
    ENDED = 5


LEASED = attempts.c.phase <= int(Phase.SEALED)
ROLLOUTS = sa.select(rollouts, groups.c.split, groups.c.task_index, groups.c.step, groups.c.seed).join(
    groups, groups.c.id == rollouts.c.group_id
)
ATTEMPTS = sa.select(*(column for column in attempts.c if column.name not in ("log", "output_json")))
_ATTEMPT = ATTEMPTS.where(attempts.c.id == sa.bindparam("id"))
_ROLLOUT = ROLLOUTS.where(rollouts.c.id == sa.bindparam("id"))
_UPDATE_ATTEMPT = attempts.update().where(attempts.c.id == sa.bindparam("key"))
_UPDATE_ROLLOUT = rollouts.update().where(rollouts.c.id == sa.bindparam("key"))


def rollout(db: sa.Connection, rollout_id: str) -> Row:
    if row := db.execute(_ROLLOUT, {"id": rollout_id}).first():
        return row
    raise RefusalError(grpc.StatusCode.NOT_FOUND, f"there is no rollout {rollout_id!r}")


def attempt(db: sa.Connection, attempt_id: str, up_to: Phase = Phase.ENDED) -> Row:
    row = db.execute(_ATTEMPT, {"id": attempt_id}).first()
    if not row:
        raise RefusalError(grpc.StatusCode.NOT_FOUND, f"there is no attempt {attempt_id!r}")
    if row.phase > up_to:
        raise over(attempt_id)
    return row


def over(attempt_id: str) -> RefusalError:
    return RefusalError(grpc.StatusCode.FAILED_PRECONDITION, f"attempt {attempt_id} is over")


def update_attempt(db: sa.Connection, attempt_id: str, **values: Any) -> None:
    db.execute(_UPDATE_ATTEMPT, {"key": attempt_id, **values})


def update_rollout(db: sa.Connection, rollout_id: str, **values: Any) -> None:
    db.execute(_UPDATE_ROLLOUT, {"key": rollout_id, **values})
