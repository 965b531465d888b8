"""Reading and writing OTLP spans, and the names of the attributes that the mesh relies on."""

from collections.abc import Iterator, Mapping
from typing import Any

from opentelemetry.proto.collector.trace.v1 import trace_service_pb2
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

ExportRequest = trace_service_pb2.ExportTraceServiceRequest
ExportResponse = trace_service_pb2.ExportTraceServiceResponse
TRACE_SERVICE = trace_service_pb2.DESCRIPTOR.services_by_name["TraceService"]

ROLLOUT_ID = "rollmesh.rollout.id"
CALL_RECORDED = "rollmesh.call.recorded"
"""`true`, or for a refused model call the reason why it has no record."""
CALL_SPAN_NAME = "model call"


def each_span(request: ExportRequest) -> Iterator[tuple[str, Span]]:
    """Each span with the name of the service that emitted it."""
    for batch in request.resource_spans:
        service = str(attributes_of(batch.resource).get("service.name", ""))
        for scope in batch.scope_spans:
            yield from ((service, span) for span in scope.spans)


def export_request(service: str, spans: list[Span]) -> ExportRequest:
    request = ExportRequest()
    batch = request.resource_spans.add()
    set_attributes(batch.resource, {"service.name": service})
    batch.scope_spans.add().spans.extend(spans)
    return request


def attributes_of(holder: Any) -> dict[str, Any]:
    return {pair.key: _plain(pair.value) for pair in holder.attributes}


def set_attributes(holder: Any, values: Mapping[str, str | bool | int | float | None]) -> None:
    """Add or replace attributes of a span or a resource. None is left out."""
    kinds = {str: "string_value", bool: "bool_value", int: "int_value", float: "double_value"}
    for index in reversed(range(len(holder.attributes))):
        if holder.attributes[index].key in values:
            del holder.attributes[index]
    for key, value in values.items():
        if value is not None:
            field: dict[str, Any] = {kinds[type(value)]: value}
            holder.attributes.append(KeyValue(key=key, value=AnyValue(**field)))


def _plain(value: AnyValue) -> Any:
    match value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [_plain(item) for item in value.array_value.values]
        case "kvlist_value":
            return {pair.key: _plain(pair.value) for pair in value.kvlist_value.values}
        case "bytes_value":
            return value.bytes_value.hex()
        case kind:
            return getattr(value, kind)
