"""An OTLP/HTTP collector that keeps what it gets, and can pass it on to a Jaeger that predates OTLP."""

import contextlib
import json
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from rollmesh.telemetry.spans import ExportRequest, attributes_of, each_span
from tests.observability.programs import HTTP


class Relay(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans = []
        """Pairs of a service's name and a span."""
        self.keys = set()

    def forward(self, zipkin_url):
        body = json.dumps([_as_zipkin(*pair) for pair in list(self.spans)]).encode()
        HTTP.open(urllib.request.Request(zipkin_url, body, {"content-type": "application/json"})).close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = ExportRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
        self.server.keys.add(self.headers["x-collector-key"])
        self.server.spans.extend(list(each_span(request)))
        self.send_response(200 if self.path == "/v1/traces" else 404)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def _as_zipkin(service, span):
    return {
        "traceId": span.trace_id.hex(),
        "id": span.span_id.hex(),
        **({"parentId": span.parent_span_id.hex()} if span.parent_span_id else {}),
        "name": span.name,
        "timestamp": span.start_time_unix_nano // 1000,
        "duration": max((span.end_time_unix_nano - span.start_time_unix_nano) // 1000, 1),
        "localEndpoint": {"serviceName": service},
        "tags": {key: str(value) for key, value in attributes_of(span).items()},
    }


@contextlib.contextmanager
def relay():
    with Relay() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
