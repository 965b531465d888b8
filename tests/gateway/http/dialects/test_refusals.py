"""The reason for a refusal reaches the ledger's form of Envoy's span."""

import aiohttp
import pytest

from rollmesh.limits import REQUEST_BYTES
from rollmesh_scheduler.ledger.spans_and_events import _call_span
from tests.gateway.harness import CHAT, HELLO, key_of, until

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def span_of(pod, method, path, **options):
    attempt, before = pod.gateway.attempt, len(pod.spans)
    async with aiohttp.request(method, pod.url + path, headers={"x-api-key": key_of(attempt)}, **options) as reply:
        await reply.read()
    await until(lambda: any(span.trace_id.hex() == attempt.trace_id for span in pod.spans[before:]))
    return _call_span(pod.spans[-1])


async def test_refusal_keeps_its_route_and_the_start_of_a_message_in_any_script(pod):
    part = {"type": "100% ø\n" + "語" * 400}
    span = await span_of(pod, "POST", f"{CHAT}?beta=true", json={"messages": [{"role": "user", "content": [part]}]})
    assert (span.http_status, span.route, span.recorded) == (400, CHAT, False)
    assert span.refusal.startswith("messages.0.content.0: Content of type `100% ø\n語語")
    assert 497 < len(span.refusal.encode()) <= 500


async def test_full_context_and_a_body_that_envoy_turns_away_are_refusals(pod):
    pod.engine.context_length = 8
    assert "maximum context length" in (await span_of(pod, "POST", CHAT, json={"messages": HELLO})).refusal
    span = await span_of(pod, "POST", CHAT, json={"messages": "x" * REQUEST_BYTES})
    assert (span.http_status, span.route, "at most" in span.refusal) == (413, CHAT, True)


async def test_probes_served_calls_and_calls_after_the_end_are_no_refusals(pod):
    probes = [("HEAD", "/"), ("POST", "/api/telemetry"), ("GET", "/v1/responses"), ("POST", CHAT)]
    spans = [await span_of(pod, method, path, json={"messages": HELLO}) for method, path in probes]
    await pod.gateway.close_attempt()
    spans.append(await span_of(pod, "POST", CHAT, json={"messages": HELLO}))
    assert [(span.http_status, span.refusal) for span in spans] == [(code, "") for code in (404, 404, 405, 200, 403)]
