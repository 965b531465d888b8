"""The learner's transactions: groups are submitted, consumed by a step, and in the end pruned."""

import re
from collections.abc import Sequence

import grpc
import sqlalchemy as sa

from rollmesh import limits
from rollmesh.records.stored_json import read_stored
from rollmesh.rpc.client import RefusalError
from rollmesh.v1 import scheduler_pb2 as pb
from rollmesh_scheduler.ledger.tables import attempts, events, groups, rollouts, spans, tasks

_PRUNED_AT_ONCE = 32


def submit(db: sa.Connection, submitted: Sequence[pb.Group], max_attempts: int) -> None:
    known = set(db.scalars(sa.select(groups.c.id).where(groups.c.id.in_([group.id for group in submitted]))))
    new = list({group.id: _checked(group) for group in submitted if group.id not in known}.values())
    if not new:
        return
    db.execute(
        groups.insert(),
        [{"id": g.id, "split": g.split, "task_index": g.task_index, "seed": g.seed, "unfinished": g.size} for g in new],
    )
    db.execute(tasks.insert(), [{"group_id": group.id, "task_json": group.task_json} for group in new])
    queued = {"state": pb.ROLLOUT_STATE_QUEUED, "attempts": 0, "attempts_allowed": max_attempts}
    members = [{"id": f"{group.id}-{n}", "group_id": group.id, **queued} for group in new for n in range(group.size)]
    db.execute(rollouts.insert(), members)


def _checked(group: pb.Group) -> pb.Group:
    if not re.fullmatch(r"[0-9A-Za-z]{1,40}", group.id):
        problem = "its ID must be 1 to 40 letters and digits"
    elif group.size < 1:
        problem = "its size must be at least 1"
    elif _too_large(group.task_json):
        problem = f"its task is over {limits.TASK_BYTES} bytes"
    else:
        return group
    raise RefusalError(grpc.StatusCode.INVALID_ARGUMENT, f"group {group.id!r}: {problem}")


def _too_large(task_json: str) -> bool:
    """Its JSON is never shorter than what it counts for, so few tasks need parsing."""
    size = limits.counted_bytes(task_json)
    return size > limits.TASK_BYTES and limits.counted_bytes(read_stored(task_json)) > limits.TASK_BYTES


def consume(db: sa.Connection, group_ids: Sequence[str], step: int, attempts_seen: int | None = None) -> None:
    if attempts_seen is not None:
        made = db.scalar(sa.select(sa.func.sum(rollouts.c.attempts)).where(rollouts.c.group_id.in_(group_ids)))
        reopened = db.scalar(sa.select(groups.c.id).where(groups.c.id.in_(group_ids), groups.c.unfinished > 0))
        if reopened or (made or 0) != attempts_seen:
            raise RefusalError(grpc.StatusCode.ABORTED, "a rollout has been retried since its group was read")
    taken = sa.select(groups.c.id, groups.c.step).where(groups.c.id.in_(group_ids), groups.c.step != step)
    if row := db.execute(taken).first():
        raise RefusalError(grpc.StatusCode.FAILED_PRECONDITION, f"step {row.step} has consumed group {row.id} already")
    db.execute(groups.update().where(groups.c.id.in_(group_ids)).values(step=step))


def rewind(db: sa.Connection, step: int) -> None:
    db.execute(groups.update().where(groups.c.step > step).values(step=None))


def prunable(db: sa.Connection, step: int) -> tuple[list[str], list[str]]:
    """Some of the groups up to a step that still have their tasks, and those groups' attempts."""
    old = (
        sa.select(tasks.c.group_id).join(groups, groups.c.id == tasks.c.group_id).where(groups.c.step.between(1, step))
    )
    group_ids = list(db.scalars(old.limit(_PRUNED_AT_ONCE)))
    theirs = sa.select(attempts.c.id).join(rollouts, rollouts.c.id == attempts.c.rollout_id)
    return group_ids, list(db.scalars(theirs.where(rollouts.c.group_id.in_(group_ids))))


def prune(db: sa.Connection, group_ids: Sequence[str], attempt_ids: Sequence[str]) -> None:
    for column in (events.c.attempt_id, spans.c.attempt_id, attempts.c.id):
        db.execute(column.table.delete().where(column.in_(attempt_ids)))
    db.execute(tasks.delete().where(tasks.c.group_id.in_(group_ids)))
