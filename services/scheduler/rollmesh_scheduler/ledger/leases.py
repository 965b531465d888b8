"""The transactions that start and end attempts, and so move rollouts from state to state."""

import copy
import secrets
import zlib
from collections.abc import Sequence

import grpc
import sqlalchemy as sa

from rollmesh import limits
from rollmesh.rpc.client import RefusalError
from rollmesh.rpc.credentials import AttemptClaims, Role, Signer
from rollmesh.v1 import scheduler_pb2 as pb
from rollmesh_scheduler.ledger import ended_attempts, rows
from rollmesh_scheduler.ledger.rows import ATTEMPTS, LEASED, ROLLOUTS, Phase, Row
from rollmesh_scheduler.ledger.tables import attempts, groups, rollouts, tasks

_QUEUED = ROLLOUTS.where(rollouts.c.state == pb.ROLLOUT_STATE_QUEUED).order_by(rollouts.c.serial)
_TASKS = sa.select(tasks).where(tasks.c.group_id.in_(sa.bindparam("ids", expanding=True)))
_COUNT = (
    groups.update()
    .where(groups.c.id == sa.bindparam("key"))
    .values(unfinished=groups.c.unfinished + sa.bindparam("change"))
)
# Keeps one reply to a runner small, however large the tasks are.
_LEASED_BYTES = 64 << 20


def lease(db: sa.Connection, signer: Signer, runner: str, limit: int, now: float, deadline: float) -> list[pb.Lease]:
    queued = db.execute(_QUEUED.limit(limit)).all()
    if not queued:
        return []
    task_of = {row.group_id: row.task_json for row in db.execute(_TASKS, {"ids": [row.group_id for row in queued]})}
    leases: list[pb.Lease] = []
    size = 0
    for rollout in queued:
        if size > _LEASED_BYTES:
            break
        ids = {"number": rollout.attempts + 1, "trace_id": secrets.token_hex(16), "root_span_id": secrets.token_hex(8)}
        leases.append(_lease(signer, rollout, task_of[rollout.group_id], **ids))
        size += len(task_of[rollout.group_id])
        times = {"phase": int(Phase.RUNNING), "start_time": now, "deadline": deadline}
        db.execute(
            attempts.insert(), {"id": leases[-1].attempt_id, "rollout_id": rollout.id, "runner": runner, **ids, **times}
        )
        rows.update_rollout(db, rollout.id, state=pb.ROLLOUT_STATE_RUNNING, attempts=ids["number"])
    return leases


def _lease(signer: Signer, rollout: Row, task_json: str, number: int, trace_id: str, root_span_id: str) -> pb.Lease:
    seed = zlib.crc32(f"{rollout.seed}-{rollout.id.rpartition('-')[2]}".encode())
    claims = AttemptClaims(trace_id, root_span_id, rollout.id, number, rollout.split == "train", seed)
    return pb.Lease(
        attempt_id=claims.attempt_id,
        split=rollout.split,
        task_index=rollout.task_index,
        task_json=task_json,
        agent_credential=signer.issue(Role.AGENT, claims.encode()),
        sidecar_credential=signer.issue(Role.SIDECAR, claims.encode()),
    )


def register(db: sa.Connection, signer: Signer, runner: str, adopted: Sequence[str], now: float) -> list[pb.Lease]:
    """End the attempts that a restarted runner has lost, and return the leases of the others."""
    kept = []
    for attempt in db.execute(ATTEMPTS.where(LEASED, attempts.c.runner == runner)).all():
        if attempt.id in adopted:
            rollout = rows.rollout(db, attempt.rollout_id)
            task_json = db.execute(_TASKS, {"ids": [rollout.group_id]}).one().task_json
            kept.append(_lease(signer, rollout, task_json, attempt.number, attempt.trace_id, attempt.root_span_id))
        else:
            _end(db, attempt, infrastructure("runner_restarted", f"runner {runner} was restarted"), now)
    return kept


def hand_back(db: sa.Connection, runners: Sequence[str], result: pb.Result, now: float) -> None:
    """End these runners' attempts. Nothing went wrong with them, so they do not count towards `mesh.max_attempts`."""
    for attempt in db.execute(ATTEMPTS.where(LEASED, attempts.c.runner.in_(runners))).all():
        allowed = rows.rollout(db, attempt.rollout_id).attempts_allowed
        rows.update_rollout(db, attempt.rollout_id, attempts_allowed=allowed + 1)
        _end(db, attempt, result, now)


def extend(db: sa.Connection, attempt_ids: Sequence[str] | None, deadline: float) -> set[str]:
    """Move the deadline of these leases, or of all. Returns those that still hold."""
    which = sa.true() if attempt_ids is None else attempts.c.id.in_(attempt_ids)
    return set(db.scalars(attempts.update().where(LEASED, which).values(deadline=deadline).returning(attempts.c.id)))


def expire(db: sa.Connection, now: float) -> float | None:
    """End the leases that have run out. Returns the next deadline."""
    for attempt in db.execute(ATTEMPTS.where(LEASED, attempts.c.deadline <= now)).all():
        _end(db, attempt, infrastructure("lease_expired", f"runner {attempt.runner} sent no heartbeat in time"), now)
    deadline: float | None = db.scalar(sa.select(sa.func.min(attempts.c.deadline)).where(LEASED))
    return deadline


def advance(db: sa.Connection, attempt_id: str, phase: Phase) -> Row:
    """Move a leased attempt on to CLOSED or SEALED. Returns it as it was."""
    attempt = rows.attempt(db, attempt_id, up_to=Phase.SEALED)
    if attempt.phase < phase:
        rows.update_attempt(db, attempt_id, phase=int(phase))
    return attempt


def finish(db: sa.Connection, request: pb.FinishAttemptRequest, now: float) -> None:
    attempt, result = rows.attempt(db, request.attempt_id), request.result
    if attempt.phase > Phase.SEALED:
        if pb.Result.FromString(attempt.result) == result:
            return
        raise rows.over(attempt.id)
    if result.HasField("reward") and (result.fault or not abs(result.reward) <= limits.REWARD):
        raise RefusalError(grpc.StatusCode.INVALID_ARGUMENT, "only a success has a reward, and it is a finite number")
    if attempt.phase != Phase.SEALED and result.fault != pb.FAULT_INFRASTRUCTURE:
        raise RefusalError(grpc.StatusCode.FAILED_PRECONDITION, f"attempt {attempt.id} is not sealed")
    _end(db, attempt, result, now, output_json=request.output_json, log=request.log.encode())


def cancel(db: sa.Connection, rollout_id: str, now: float) -> None:
    rollout = rows.rollout(db, rollout_id)
    result = pb.Result(cause="cancelled", error="an admin cancelled it")
    if rollout.state == pb.ROLLOUT_STATE_RUNNING:
        attempt = rows.attempt(db, f"{rollout.id}.{rollout.attempts}")
        _close(db, attempt, result, now)
        ended_attempts.note(db, ended_attempts.EndedAttempt(attempt, result, now, retried=False))
    if rollout.state in (pb.ROLLOUT_STATE_QUEUED, pb.ROLLOUT_STATE_RUNNING):
        _settle(db, rollout, pb.ROLLOUT_STATE_CANCELLED, result)
    elif rollout.state != pb.ROLLOUT_STATE_CANCELLED:
        raise RefusalError(grpc.StatusCode.FAILED_PRECONDITION, f"rollout {rollout_id} has ended already")


def retry(db: sa.Connection, rollout_id: str, max_attempts: int) -> None:
    rollout = rows.rollout(db, rollout_id)
    if rollout.step is not None:
        raise RefusalError(
            grpc.StatusCode.FAILED_PRECONDITION, f"step {rollout.step} has consumed rollout {rollout_id}"
        )
    if rollout.state not in (pb.ROLLOUT_STATE_FAILED, pb.ROLLOUT_STATE_CANCELLED):
        raise RefusalError(grpc.StatusCode.FAILED_PRECONDITION, f"rollout {rollout_id} is neither failed nor cancelled")
    allowed = rollout.attempts + max_attempts
    rows.update_rollout(db, rollout_id, state=pb.ROLLOUT_STATE_QUEUED, attempts_allowed=allowed, result=None)
    db.execute(_COUNT, {"key": rollout.group_id, "change": 1})


def lost(db: sa.Connection) -> list[str]:
    """The attempts that are over, but that the gateway may still be serving."""
    return list(db.scalars(sa.select(attempts.c.id).where(attempts.c.phase == int(Phase.LOST))))


def mark_closed(db: sa.Connection, attempt_ids: Sequence[str]) -> None:
    db.execute(attempts.update().where(attempts.c.id.in_(attempt_ids)).values(phase=int(Phase.ENDED)))


def infrastructure(cause: str, error: str) -> pb.Result:
    return pb.Result(fault=pb.FAULT_INFRASTRUCTURE, cause=cause, error=error)


def _end(db: sa.Connection, attempt: Row, result: pb.Result, now: float, **kept: str | bytes) -> None:
    _close(db, attempt, result, now, **kept)
    rollout = rows.rollout(db, attempt.rollout_id)
    retried = result.fault == pb.FAULT_INFRASTRUCTURE and rollout.attempts < rollout.attempts_allowed
    ended_attempts.note(db, ended_attempts.EndedAttempt(attempt, result, now, retried))
    if retried:
        rows.update_rollout(db, rollout.id, state=pb.ROLLOUT_STATE_QUEUED)
    else:
        _settle(db, rollout, pb.ROLLOUT_STATE_FAILED if result.fault else pb.ROLLOUT_STATE_SUCCEEDED, result)


def _close(db: sa.Connection, attempt: Row, result: pb.Result, now: float, **kept: str | bytes) -> None:
    phase = Phase.ENDED if attempt.phase == Phase.SEALED else Phase.LOST
    rows.update_attempt(db, attempt.id, phase=int(phase), end_time=now, result=result.SerializeToString(), **kept)


def _settle(db: sa.Connection, rollout: Row, state: int, result: pb.Result) -> None:
    reward = result.reward if result.HasField("reward") else None
    brief = copy.copy(result)
    brief.ClearField("workspace")
    rows.update_rollout(db, rollout.id, state=state, reward=reward, result=brief.SerializeToString())
    db.execute(_COUNT, {"key": rollout.group_id, "change": -1})
