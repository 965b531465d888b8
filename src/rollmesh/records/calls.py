"""Reading the gateway's records, and joining them to Envoy's spans."""

from collections.abc import Iterable, Sequence
from typing import Any

from rollmesh.records.delta import whole_conversations
from rollmesh.rpc.client import bearer, persist
from rollmesh.v1 import gateway_pb2, gateway_pb2_grpc, scheduler_pb2
from rollmesh.v1.gateway_pb2 import Call
from rollmesh.v1.scheduler_pb2 import CallSpan

# Envoy's flags for a connection to the gateway that broke.
_BROKEN = {"UF", "UC", "UR", "UH", "UPE"}


async def read_calls(
    gateway: gateway_pb2_grpc.GatewayServiceStub, attempt_ids: Sequence[str], token: str | None = None
) -> dict[str, list[Call]]:
    """Each attempt's records, as differences. `token` is for a channel that carries none."""
    metadata = bearer(token) if token else None

    async def read() -> dict[str, list[Call]]:
        replies: Any = gateway.ListCalls(gateway_pb2.ListCallsRequest(attempt_ids=attempt_ids), metadata=metadata)
        return {reply.attempt_id: list(reply.calls) async for reply in replies}

    return await persist(read)


def last_conversation(calls: Sequence[Call], chosen: Sequence[Call]) -> list[dict[str, Any]]:
    """The messages and the reply of the last of some of an attempt's records."""
    if not chosen:
        return []
    last = whole_conversations(calls)[chosen[-1].call_index]
    return [*last.messages, last.reply]


def delivered(calls: Iterable[Call], spans: Iterable[CallSpan]) -> list[Call]:
    """The calls that the gateway finished and whose whole reply went to the agent.

    An SDK may hang up on a stream as soon as it has read the last event, so bytes decide on the agent's side. A gateway
    that dies after the last byte still leaves the reply without its end, and clients raise.
    """
    sent = {span.span_id: span.response_bytes for span in spans if span.http_status == 200 and not broke(span)}
    finished = (call for call in calls if call.status == gateway_pb2.CALL_STATUS_FINISHED)
    return [call for call in finished if sent.get(call.span_id, -1) >= call.response_bytes]


def may_train(rollout: scheduler_pb2.Rollout) -> bool:
    """Only a sealed attempt may train, and these are the two ways in which one ends."""
    return rollout.state == scheduler_pb2.ROLLOUT_STATE_SUCCEEDED or rollout.result.fault == scheduler_pb2.FAULT_AGENT


def unrecorded(calls: Iterable[Call], spans: Iterable[CallSpan]) -> set[str]:
    """The IDs of the spans whose replies reached the agent, but that have no record. There should be none."""
    answered = {span.span_id for span in spans if span.recorded and span.http_status == 200 and span.flags == "-"}
    return answered - {call.span_id for call in calls}


def trainable(calls: Iterable[Call], spans: Iterable[CallSpan]) -> list[Call]:
    """The delivered calls that the policy sampled."""
    return [call for call in delivered(calls, spans) if call.policies and call.completion_ids]


def broke(span: CallSpan) -> bool:
    return not _BROKEN.isdisjoint(span.flags.split(","))
