"""What an agent sends besides model calls: its events, its own spans, and requests for its rollout.

All go on with the agent's own credential.
"""

import base64
import re
import secrets
import zlib
from typing import Any

import grpc
import orjson
from google.api.httpbody_pb2 import HttpBody
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub

from rollmesh import limits
from rollmesh.records.events import checked_data
from rollmesh.rpc.client import RefusalError, bearer, bearer_token, persist
from rollmesh.rpc.server import Context, metadata_of
from rollmesh.telemetry import spans
from rollmesh.v1 import scheduler_pb2, scheduler_pb2_grpc
from rollmesh_sidecar.settings import EVENT_PATH, ROLLOUTS_PATH

_HTTP_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.UNIMPLEMENTED: 405,
    grpc.StatusCode.FAILED_PRECONDITION: 409,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 413,
}
_PROTOBUF = "application/x-protobuf"
_EVENT_FORM = 'an event is a JSON object such as {"event_type": "reward", "data": {"value": 1.0}}'


class Posts:
    def __init__(self, scheduler: grpc.aio.Channel) -> None:
        self._scheduler = scheduler_pb2_grpc.SchedulerServiceStub(scheduler)
        self._intake: Any = TraceServiceStub(scheduler)

    async def ServeHttp(self, request: HttpBody, context: Context) -> HttpBody:
        metadata = metadata_of(context)
        try:
            status, reply = 200, await self._answer(request.data, metadata)
        except RefusalError as refusal:
            status, reply = _HTTP_STATUS.get(refusal.code, 500), _error(str(refusal), metadata)
        await context.send_initial_metadata((("x-rollmesh-status", str(status)),))
        return reply

    async def Export(self, request: spans.ExportRequest, context: Context) -> Any:
        return await _forward(self._intake.Export, request, metadata_of(context))

    async def _answer(self, body: bytes, metadata: dict[str, Any]) -> HttpBody:
        rollout_id = _rollout_id(metadata)
        if metadata["x-rollmesh-method"] != (method := "GET" if rollout_id else "POST"):
            raise RefusalError(grpc.StatusCode.UNIMPLEMENTED, f"use {method}")
        if rollout_id:
            asked = scheduler_pb2.GetOwnRolloutRequest(rollout_id=rollout_id)
            return _rollout(rollout_id, await _forward(self._scheduler.GetOwnRollout, asked, metadata))
        body = _decoded(body, metadata["x-rollmesh-content-encoding"])
        if _is_event(metadata):
            request = scheduler_pb2.PostEventRequest(event=_event(body), event_id=secrets.token_hex(8))
            await _forward(self._scheduler.PostEvent, request, metadata)
            return _json({})
        as_json = _is_json(metadata)
        await _forward(self._intake.Export, _spans(body, as_json), metadata)
        return _json({}) if as_json else HttpBody(content_type=_PROTOBUF)


def _is_event(metadata: dict[str, Any]) -> bool:
    return str(metadata["x-rollmesh-path"]).partition("?")[0].endswith(EVENT_PATH)


def _rollout_id(metadata: dict[str, Any]) -> str:
    """The rollout whose address the request is for, if it is for one."""
    found = re.fullmatch(f"{ROLLOUTS_PATH}([^/]+)", metadata["x-rollmesh-path"].partition("?")[0])
    return found[1] if found and not _is_event(metadata) else ""


def _rollout(rollout_id: str, own: scheduler_pb2.GetOwnRolloutResponse) -> HttpBody:
    """In the shape that Agent Lightning's server gives it."""
    attempt = str(own.attempt)
    status = {"state": "running", "last_attempt_id": attempt}
    task = orjson.Fragment(own.task_json)
    rollout = {"rollout_id": rollout_id, "input": task, "is_train": own.training, "status": status}
    return _json({"rollout": rollout | {"config": {}, "metadata": {}}, "attempts": [attempt]})


def _is_json(metadata: dict[str, Any]) -> bool:
    return "json" in metadata.get("x-rollmesh-content-type", "")


def _error(message: str, metadata: dict[str, Any]) -> HttpBody:
    """OTLP wants a Status, in the encoding of the request."""
    if _is_event(metadata) or _rollout_id(metadata):
        return _json({"error": {"message": message}})
    if _is_json(metadata):
        return _json({"message": message})
    return HttpBody(content_type=_PROTOBUF, data=Status(message=message).SerializeToString())


async def _forward(method: Any, request: Any, metadata: dict[str, Any]) -> Any:
    try:
        return await persist(lambda: method(request, metadata=bearer(bearer_token(metadata))))
    except grpc.aio.AioRpcError as error:
        unknown = error.code() == grpc.StatusCode.UNAUTHENTICATED
        message = "send the API key as a bearer token" if unknown else error.details() or ""
        raise RefusalError(error.code(), message) from error


def _decoded(body: bytes, encoding: str) -> bytes:
    if encoding == "identity":
        return body
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        body = inflater.decompress(body, limits.REQUEST_BYTES)
    except zlib.error:
        raise _invalid("the body's content-encoding must be gzip or deflate") from None
    if inflater.unconsumed_tail:
        raise RefusalError(grpc.StatusCode.RESOURCE_EXHAUSTED, f"the body is over {limits.REQUEST_BYTES} bytes")
    return body


def _event(body: bytes) -> scheduler_pb2.Event:
    try:
        event = orjson.loads(body)
        event_type, data = event["event_type"], checked_data(event.get("data", {}))
        return scheduler_pb2.Event(event_type=event_type, data_json=orjson.dumps(data).decode())
    except orjson.JSONDecodeError as error:
        raise _invalid(f"not valid JSON ({error}); {_EVENT_FORM}") from None
    except ValueError as error:
        raise _invalid(str(error)) from None
    except (KeyError, TypeError):
        raise _invalid(_EVENT_FORM) from None


def _spans(body: bytes, as_json: bool) -> spans.ExportRequest:
    try:
        if not as_json:
            return spans.ExportRequest.FromString(body)
        message = _with_base64_ids(orjson.loads(body))
        return json_format.ParseDict(message, spans.ExportRequest(), ignore_unknown_fields=True)
    except (DecodeError, json_format.ParseError, ValueError, TypeError, RecursionError) as error:
        raise _invalid(f"not an OTLP trace request ({error})"[:500]) from None


def _with_base64_ids(value: Any) -> Any:
    """OTLP's JSON spells IDs in hex, where protobuf's own spells bytes in base64."""
    if isinstance(value, list):
        return [_with_base64_ids(item) for item in value]
    if not isinstance(value, dict):
        return value
    ids = {key: value[key] for key in ("traceId", "spanId", "parentSpanId") if key in value}
    encoded = {key: base64.b64encode(bytes.fromhex(text)).decode() for key, text in ids.items()}
    return {key: _with_base64_ids(item) for key, item in value.items()} | encoded


def _invalid(message: str) -> RefusalError:
    return RefusalError(grpc.StatusCode.INVALID_ARGUMENT, message)


def _json(value: Any) -> HttpBody:
    return HttpBody(content_type="application/json", data=orjson.dumps(value))
