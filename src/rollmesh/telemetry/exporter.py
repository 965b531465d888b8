"""Hands finished spans to the OpenTelemetry SDK, which sends them from a thread and drops what it cannot."""

import functools
import json
import os
import threading
from typing import Any

from opentelemetry.proto.trace.v1.trace_pb2 import Span
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags

from rollmesh.telemetry.spans import attributes_of

_SECONDS_TO_CLOSE = 2
_SCOPE = InstrumentationScope("rollmesh")
_KINDS: dict[int, SpanKind] = {Span.SpanKind.Value(f"SPAN_KIND_{kind.name}"): kind for kind in SpanKind}


class Collector:
    def __init__(self, protocol: str, run: str, with_messages: bool) -> None:
        self.with_messages = with_messages
        self._sampler: Any = TracerProvider(shutdown_on_exit=False).sampler
        base = Resource.create({"rollmesh.run": run})
        self._resource = functools.lru_cache(64)(lambda service: base.merge(Resource({"service.name": service})))
        # A step's spans come in one burst. Those with messages are large, and collectors refuse requests over 4 MiB.
        queue, batch = (2048, 32) if with_messages else (32_768, 512)
        self._processor = BatchSpanProcessor(
            _exporter(protocol),
            max_queue_size=None if os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") else queue,
            max_export_batch_size=None if _sizes_are_set() else batch,
            schedule_delay_millis=None if os.environ.get("OTEL_BSP_SCHEDULE_DELAY") else 1000,
        )

    def send(self, service: str, span: Span) -> None:
        """Queue a span, without waiting. Samplers go by the trace's ID, so all services keep the same traces."""
        if self._sampler.should_sample(None, int.from_bytes(span.trace_id), span.name).decision.is_sampled():
            self._processor.on_end(_readable(span, self._resource(service)))

    def close(self) -> None:
        # The SDK would wait half a minute for a collector that is dead.
        closing = threading.Thread(target=self._processor.shutdown, daemon=True)
        closing.start()
        closing.join(_SECONDS_TO_CLOSE)


def _sizes_are_set() -> bool:
    return any(os.environ.get(f"OTEL_BSP_MAX_{name}_SIZE") for name in ("QUEUE", "EXPORT_BATCH"))


def _exporter(protocol: str) -> SpanExporter:
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


def _readable(span: Span, resource: Resource) -> ReadableSpan:
    failed = span.status.code == span.status.STATUS_CODE_ERROR
    return ReadableSpan(
        name=span.name,
        context=_context(span.trace_id, span.span_id),
        parent=_context(span.trace_id, span.parent_span_id) if span.parent_span_id else None,
        resource=resource,
        attributes=_attributes(span),
        events=[Event(event.name, _attributes(event), event.time_unix_nano) for event in span.events],
        links=[Link(_context(link.trace_id, link.span_id), _attributes(link)) for link in span.links],
        kind=_KINDS.get(span.kind, SpanKind.INTERNAL),
        status=Status(StatusCode.ERROR, span.status.message) if failed else Status(),
        start_time=span.start_time_unix_nano,
        end_time=span.end_time_unix_nano,
        instrumentation_scope=_SCOPE,
    )


def _context(trace_id: bytes, span_id: bytes) -> SpanContext:
    # An ID of the wrong length, as an agent may send, would fail its whole batch.
    ids = int.from_bytes(trace_id[:16]), int.from_bytes(span_id[:8])
    return SpanContext(*ids, is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED))


def _attributes(holder: Any) -> dict[str, Any]:
    found = {key: value for key, value in attributes_of(holder).items() if value is not None}
    return {key: json.dumps(value) if isinstance(value, dict) else value for key, value in found.items()}
