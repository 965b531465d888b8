"""Whether Envoy's spans and the gateway's records tell the same story of an attempt."""

from collections.abc import Sequence

from rollmesh.records.calls import unrecorded
from rollmesh.v1.gateway_pb2 import Call
from rollmesh.v1.scheduler_pb2 import CallSpan


def disagreement(calls: Sequence[Call], spans: Sequence[CallSpan]) -> str | None:
    """What is missing on one side, or None if the attempt can be sealed."""
    recorded, traced = {call.span_id for call in calls}, {span.span_id for span in spans}
    if untraced := recorded - traced:
        return f"Envoy's span never arrived for {len(untraced)} of the gateway's {len(recorded)} requests"
    if missing := unrecorded(calls, spans):
        return f"the gateway has no record of {len(missing)} replies that reached the agent"
    return None
