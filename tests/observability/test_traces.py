import asyncio
import json
import os
import socket
import subprocess
import sys

import pytest

from rollmesh import Client, UsageError
from rollmesh.rpc.client import connect
from rollmesh.rpc.server import Service, serve
from rollmesh.telemetry import collector, spans
from rollmesh.telemetry.spans import attributes_of
from rollmesh.v1 import scheduler_pb2, scheduler_pb2_grpc
from tests.observability.programs import get, jaeger
from tests.observability.relay import relay
from tests.support import simulated
from tests.support.project import Project, wait_until


@pytest.fixture(autouse=True)
def no_collector_of_the_user(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def details(shared):
    """The scored rollouts of the first step."""
    with Client(shared.finish().run) as client:
        return [client.rollout(rollout.id) for rollout in client.rollouts(step=1, split="train")]


def named(collected, name):
    return [span for _, span in collected if span.name == name]


def test_jaeger_finds_a_rollout_by_its_id_with_every_service_in_one_tree(finished, details, tmp_path):
    with jaeger(tmp_path) as (zipkin, api):
        finished.collector.forward(zipkin)

        def whole():
            tags = json.dumps({spans.ROLLOUT_ID: details[0].id})
            found = json.loads(get(f"{api}/traces", service="runner", tags=tags))["data"]
            return found if found and len(found[0]["spans"]) >= 8 else None

        (trace,) = wait_until(whole, "the trace")
    assert int(trace["traceID"], 16) == int(details[0].trace_id, 16)
    label = {
        span["spanID"]: f"{trace['processes'][span['processID']]['serviceName']}: {span['operationName']}"
        for span in trace["spans"]
    }
    parents = {label[span["spanID"]]: [label[up["spanID"]] for up in span["references"]] for span in trace["spans"]}
    under_root = ["runner: agent", "runner: grader", "envoy: model call", "sidecar: event", "agent: think"]
    assert parents == {
        "runner: attempt": [],
        "gateway: chat none": ["envoy: model call"],
        **{name: ["runner: attempt"] for name in (*under_root, "learner: consumed")},
    }


def test_every_attempt_is_copied_once_with_the_headers(finished):
    roots = [attributes_of(span)[spans.ROLLOUT_ID] for span in named(finished.collector.spans, "attempt")]
    assert len(roots) == len(set(roots)) == 6 * 4 + 2 * 2
    assert finished.collector.keys == {"collector-secret"}


def test_gateway_span_follows_the_genai_conventions(finished, details):
    call = details[0].history[0].calls[0]
    (span,) = [one for one in named(finished.collector.spans, "chat none") if one.parent_span_id.hex() == call.span_id]
    tags = attributes_of(span)
    assert (tags["gen_ai.operation.name"], tags["gen_ai.request.model"]) == ("chat", "policy")
    assert tags["gen_ai.usage.input_tokens"] == call.prompt_tokens
    assert tags["gen_ai.usage.output_tokens"] == call.completion_tokens
    assert tags["gen_ai.response.finish_reasons"] == [call.finish_reason]
    assert (tags["rollmesh.group.id"], tags["rollmesh.policy.version"]) == (details[0].group_id, 0)
    asked = [{"role": "user", "parts": [{"type": "text", "content": call.messages[0]["content"]}]}]
    assert json.loads(tags["gen_ai.input.messages"]) == asked


def test_step_and_its_rollouts_link_to_each_other(finished, details):
    collected = finished.collector.spans
    steps = {attributes_of(span)["rollmesh.step"]: span for span in named(collected, "step")}
    assert sorted(steps) == [1, 2, 3, 4, 5, 6]
    step, traces = steps[1], {detail.trace_id for detail in details}
    roots = {(span.trace_id, span.span_id) for span in named(collected, "attempt") if span.trace_id.hex() in traces}
    assert {(link.trace_id, link.span_id) for link in step.links} == roots
    phases = [span.name for _, span in collected if span.parent_span_id == step.span_id]
    assert phases == ["rollouts", "training", "publishing"]
    consumed = [span for span in named(collected, "consumed") if span.links[0].span_id == step.span_id]
    advantages = {span.trace_id.hex(): attributes_of(span)["rollmesh.advantage"] for span in consumed}
    assert advantages == {detail.trace_id: detail.reward - 0.5 for detail in details}


def test_agent_learns_nothing_of_the_collector_or_the_wandb_key(finished, details):
    seen = details[0].history[0].events[0]["data"]
    assert "OTEL_EXPORTER_OTLP_ENDPOINT" in seen
    assert not [value for value in seen.values() if "secret" in value or value.startswith(finished.collector.url)]


async def test_copy_goes_over_grpc_and_has_no_text_unless_asked(tmp_path, monkeypatch):
    class Intake:
        requests = ()

        async def Export(self, request, context):
            self.requests += (request,)
            return spans.ExportResponse()

    async def cancelled_in_step_two(agent):
        if not agent.claims.training or agent.task["n"] != 2:
            return await agent.play()
        async with connect(mesh.peer("scheduler"), mesh.admin_token) as channel:
            request = scheduler_pb2.CancelRolloutRequest(rollout_id=agent.claims.rollout_id)
            await scheduler_pb2_grpc.SchedulerServiceStub(channel).CancelRollout(request)
        return await asyncio.Event().wait()

    async def holds_step_three(agent):
        await (asyncio.Event().wait() if agent.task["n"] >= 4 else cancelled_in_step_two(agent))

    def arrived():
        return {(service, span.name) for request in intake.requests for service, span in spans.each_span(request)}

    intake, mesh = Intake(), simulated.mesh_of(Project(tmp_path, grader=None), "train.shuffle=false", "train.steps=3")
    async with serve("127.0.0.1:0", [Service(spans.TRACE_SERVICE, intake, {"Export": None})]) as port:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        # A cancelled attempt has no runner to report it, so the scheduler supplies its root.
        wanted = {("gateway", "chat none"), ("runner", "attempt"), ("scheduler", "attempt"), ("learner", "step")}
        async with simulated.training(mesh, holds_step_three) as run:
            await simulated.until(lambda: wanted <= arrived(), run)
    assert not [request for request in intake.requests if b"question" in request.SerializeToString()]


async def test_run_ends_well_beside_a_collector_that_never_answers(tmp_path, monkeypatch):
    project = Project(tmp_path, grader=None)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        # Whatever waited for an export would outlast the test.
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1000")
        monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "4")
        monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1")
        monkeypatch.setattr("rollmesh.telemetry.exporter._SECONDS_TO_CLOSE", 0)
        await simulated.train(simulated.mesh_of(project))
    assert project.summary()["rollouts"] == {"succeeded": 12, "failed": 0, "cancelled": 0, "retried": 0}


def test_sampler_keeps_or_drops_a_trace_whole(monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    with relay() as intake:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", intake.url)
        with collector.open_collector("test") as copy:
            for service, trace_id in [(service, digit * 32) for service in ("one", "two") for digit in "1e"]:
                copy.send(service, collector.new_span("work", trace_id, "", 1, 2))
        wait_until(lambda: len(intake.spans) >= 2, "the spans")
    assert {(service, span.trace_id.hex()) for service, span in intake.spans} == {("one", "1" * 32), ("two", "1" * 32)}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"EXPORTER_OTLP_ENDPOINT": "http://collector:4318"}, "http/protobuf"),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "http://collector:4317"}, "grpc"),
        ({"EXPORTER_OTLP_ENDPOINT": "http://collector:4318", "SDK_DISABLED": "true"}, None),
        ({"EXPORTER_OTLP_ENDPOINT": "http://collector:4318", "TRACES_EXPORTER": "none"}, None),
        ({"EXPORTER_OTLP_ENDPOINT": "http://collector:4318", "EXPORTER_OTLP_PROTOCOL": "http/json"}, UsageError),
        ({"EXPORTER_OTLP_ENDPOINT": "collector:4318"}, UsageError),
    ],
)
def test_standard_variables_choose_the_protocol(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    if expected is UsageError:
        with pytest.raises(UsageError, match="OTEL_EXPORTER_OTLP_"):
            collector.protocol()
    else:
        assert collector.protocol() == expected


def test_without_a_collector_no_service_imports_the_sdk_or_wandb():
    modules = "rollmesh_gateway.app, rollmesh_scheduler.main, rollmesh_learner.main, rollmesh_runner.main"
    code = f"import sys, {modules}; print([name for name in ('opentelemetry.sdk', 'wandb') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
