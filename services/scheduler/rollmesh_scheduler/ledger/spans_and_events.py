"""The transactions that store what happens during an attempt: its spans and its events."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import grpc
import sqlalchemy as sa
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from sqlalchemy.dialects import postgresql, sqlite

from rollmesh import limits
from rollmesh.records.events import posted_reward, read_event
from rollmesh.records.refusals import refusal_message
from rollmesh.rpc.client import RefusalError
from rollmesh.telemetry import spans as otlp
from rollmesh.v1 import scheduler_pb2 as pb
from rollmesh_scheduler.ledger import rows
from rollmesh_scheduler.ledger.rows import ATTEMPTS, Phase, Row
from rollmesh_scheduler.ledger.tables import attempts, events, spans

# Envoy refuses such a body itself, so the gateway gives no reason.
_TOO_LARGE = f"A request may have at most {limits.REQUEST_BYTES} bytes."
_LONGEST_ROUTE = 200
_BY_TRACE = ATTEMPTS.where(attempts.c.trace_id.in_(sa.bindparam("ids", expanding=True)))
_INSERT_ONCE = {
    (name, table): dialect.insert(table).on_conflict_do_nothing()
    for name, dialect in (("sqlite", sqlite), ("postgresql", postgresql))
    for table in (spans, events)
}


def store_trusted_spans(db: sa.Connection, request: otlp.ExportRequest, only_trace: str | None = None) -> list[str]:
    """Store spans of Envoy or a runner with the attempts whose traces they are in. Returns those attempts' IDs.

    Anyone can make Envoy emit a span with a key of their own invention, but nobody can guess a trace's ID.
    """
    by_trace: dict[str, list[tuple[str, Span]]] = defaultdict(list)
    for service, span in otlp.each_span(request):
        if only_trace in (None, span.trace_id.hex()):
            by_trace[span.trace_id.hex()].append((service, span))
    found = db.execute(_BY_TRACE, {"ids": list(by_trace)}).all()
    _insert_once(
        db, spans, [row for attempt in found for row in _trusted_rows(db, attempt, by_trace[attempt.trace_id])]
    )
    return [attempt.id for attempt in found]


def _trusted_rows(db: sa.Connection, attempt: Row, emitted: list[tuple[str, Span]]) -> list[dict[str, Any]]:
    kept, refused = [], attempt.refused_call_count
    for service, span in emitted:
        call = _call_span(span) if span.name == otlp.CALL_SPAN_NAME else None
        # The gateway bounds the calls that it serves. This bounds the requests that it keeps no record of.
        no_record = call and not call.recorded and 200 <= call.http_status < 500
        if no_record and (refused := refused + 1) > limits.CALLS_PER_ATTEMPT:
            continue
        kept.append(_row(attempt, service, span, trusted=True) | {"call": call and call.SerializeToString()})
    if refused != attempt.refused_call_count:
        rows.update_attempt(db, attempt.id, refused_call_count=refused)
    return kept


def _call_span(span: Span) -> pb.CallSpan:
    tags = otlp.attributes_of(span)
    status = int(tags.get("http.status_code", 0))
    refusal = refusal_message(str(tags.get(otlp.CALL_RECORDED))) or (_TOO_LARGE if status == 413 else "")
    return pb.CallSpan(
        span_id=span.span_id.hex(),
        http_status=status,
        refusal=refusal,
        route=str(tags.get("url.path", "")).partition("?")[0][-_LONGEST_ROUTE:] if refusal else "",
        response_bytes=int(tags.get("response_size", 0)),
        flags=tags.get("response_flags", "-"),
        recorded=tags.get(otlp.CALL_RECORDED) == "true",
        start_time=span.start_time_unix_nano / 1e9,
        end_time=span.end_time_unix_nano / 1e9,
    )


def store_agent_spans(db: sa.Connection, attempt_id: str, request: otlp.ExportRequest) -> None:
    """Store an agent's own spans under its attempt's root, whatever trace it put them in."""
    attempt = rows.attempt(db, attempt_id, up_to=Phase.RUNNING)
    emitted = list(otlp.each_span(request))
    count, size = attempt.agent_span_count + len(emitted), attempt.agent_span_bytes + request.ByteSize()
    _check(count, limits.AGENT_SPANS_PER_ATTEMPT, "spans in an attempt")
    _check(size, limits.AGENT_SPAN_BYTES_PER_ATTEMPT, "bytes of spans in an attempt")
    for _, span in emitted:
        if len(span.span_id) != 8:
            raise RefusalError(grpc.StatusCode.INVALID_ARGUMENT, "a span's ID must be 8 bytes long")
        span.trace_id = bytes.fromhex(attempt.trace_id)
        span.parent_span_id = span.parent_span_id or bytes.fromhex(attempt.root_span_id)
    _insert_once(db, spans, [_row(attempt, service, span, trusted=False) for service, span in emitted])
    rows.update_attempt(db, attempt_id, agent_span_count=count, agent_span_bytes=size)


def _row(attempt: Row, service: str, span: Span, trusted: bool) -> dict[str, Any]:
    otlp.set_attributes(span, {otlp.ROLLOUT_ID: attempt.rollout_id})
    return {
        "attempt_id": attempt.id,
        "trusted": trusted,
        "id": span.span_id.hex(),
        "service": service[:200].replace("\0", ""),
        "end_time": span.end_time_unix_nano / 1e9,
        "span": span.SerializeToString(),
    }


def store_event(db: sa.Connection, attempt_id: str, request: pb.PostEventRequest, graded: bool) -> None:
    attempt, event = rows.attempt(db, attempt_id, up_to=Phase.RUNNING), request.event
    count = attempt.event_count + 1
    # The least that it can count for. It spares the ledger's one thread from parsing what is far too large.
    _check(len(event.data_json) // limits.ESCAPE_BYTES, limits.EVENT_BYTES, "bytes in an event")
    _check(count, limits.EVENTS_PER_ATTEMPT, "events in an attempt")
    if event.event_type == "reward" and graded:
        raise RefusalError(grpc.StatusCode.PERMISSION_DENIED, "this run has a grader, so agents may not post rewards")
    try:
        if not (event.event_type and request.event_id.isalnum() and len(request.event_id) <= 64):
            raise ValueError("an event needs a type, and an ID of letters and digits")
        data, own_size = read_event(event.event_type, event.data_json)
        if event.event_type == "reward":
            posted_reward(data)
    except ValueError as error:
        raise RefusalError(grpc.StatusCode.INVALID_ARGUMENT, str(error)) from None
    _check(own_size, limits.EVENT_BYTES, "bytes in an event")
    _check(size := attempt.event_bytes + own_size, limits.EVENT_BYTES_PER_ATTEMPT, "bytes of events in an attempt")
    row = {"attempt_id": attempt_id, "id": request.event_id, "position": count, "event": event.SerializeToString()}
    _insert_once(db, events, [row])
    rows.update_attempt(db, attempt_id, event_count=count, event_bytes=size)


def _check(used: int, limit: int, what: str) -> None:
    if used > limit:
        raise RefusalError(grpc.StatusCode.RESOURCE_EXHAUSTED, f"the limit is {limit:,} {what}")


def _insert_once(db: sa.Connection, table: sa.Table, new: Sequence[dict[str, Any]]) -> None:
    if new:
        db.execute(_INSERT_ONCE[db.dialect.name, table], new)
