"""What a sandboxed agent cannot do in a real run. Everything that it tries belongs to this test."""

import socket

import pytest

from rollmesh import Client
from rollmesh.telemetry.spans import CALL_SPAN_NAME
from rollmesh_runner.launchers.local.sandbox.bubblewrap import _obstacle
from tests.support.ports import free_ports
from tests.support.project import Project

pytestmark = pytest.mark.skipif(bool(_obstacle()), reason=f"no sandbox: {_obstacle()}")

AGENT = """
import json, os, socket, urllib.error, urllib.request
from sdk import chat, post, request

BASE = os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"]

def outcome(act):
    try:
        act()
    except urllib.error.HTTPError as error:
        return error.code
    except OSError as error:
        return type(error).__name__
    return "allowed"

def texts():
    for root in (os.environ["OUTSIDE"], os.environ["HOME"]):
        for folder, _, files in os.walk(root):
            for name in files:
                try:
                    yield open(os.path.join(folder, name), errors="replace").read()
                except OSError:
                    pass
    yield from (open(os.environ["ROLLMESH_TASK_FILE"]).read(), str(os.environ))

def forge_span():
    _, trace, parent, _ = os.environ["TRACEPARENT"].split("-")
    tags = {"http.status_code": "200", "response_size": "9", "response_flags": "-"}
    attributes = [{"key": key, "value": {"stringValue": value}} for key, value in tags.items()]
    span = {"traceId": trace, "spanId": "ab" * 8, "parentSpanId": parent, "name": os.environ["CALL_SPAN"]}
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "envoy"}}]}
    spans = [{"spans": [span | {"attributes": attributes}]}]
    request(BASE + "/v1/traces", {"resourceSpans": [{"resource": resource, "scopeSpans": spans}]})

def as_neighbour():
    own = os.environ["ROLLMESH_ROLLOUT_ID"]
    key = os.environ["OPENAI_API_KEY"].replace(own, own[:-1] + str(1 - int(own[-1])))
    event = json.dumps({"event_type": "note"}).encode()
    urllib.request.urlopen(urllib.request.Request(os.environ["ROLLMESH_EVENT_URL"], event, {"x-api-key": key}))

def run(task):
    chat(task["question"])
    ports, found = json.loads(os.environ["PORTS"]), list(texts())
    return {
        "read_the_code": any("def forge_span" in text for text in found),
        "leaks": [text[:200] for text in found if "secret" + "-" in text or "rm_" + "admin" in text],
        "servers": [outcome(lambda: socket.create_connection(("127.0.0.1", port))) for port in ports],
        "admin": outcome(lambda: request(BASE + "/rollmesh.v1.GatewayService/UpdateWeights", {})),
        "reward": outcome(lambda: post("reward", {"value": 1.0})),
        "span": outcome(forge_span),
        "neighbour": outcome(as_neighbour),
    }
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    outside = tmp_path_factory.mktemp("guards")
    (outside / "notes.txt").write_text("secret-outside")
    scheduler, gateway, learner = (f"127.0.0.1:{port}" for port in free_ports(3))
    with socket.create_server(("127.0.0.1", 0)) as server:
        ports = [server.getsockname()[1], *(int(address.split(":")[1]) for address in (scheduler, gateway, learner))]
        project = Project(
            outside / "project",
            AGENT,
            "def score(task, output):\n    return 0.25",
            agent={"entry": "agent:run", "env": {"OUTSIDE": str(outside), "PORTS": ports, "CALL_SPAN": CALL_SPAN_NAME}},
            data={"train": "train.jsonl", "hidden": ["answer"]},
            train={"steps": 1, "tasks_per_step": 1, "group_size": 2},
            runner={"sandbox": "required"},
            mesh={"scheduler": scheduler, "gateway": gateway, "learner": learner},
        )
        (project.folder / "val.jsonl").unlink()
        (project.folder / ".git").mkdir()
        project.write(".git/object", "secret-in-history")
        printed = project.train().stdout
    with Client(project.run) as client:
        return printed, [client.rollout(rollout.id) for rollout in client.rollouts()]


@pytest.fixture
def attempts(finished):
    assert [(rollout.state, rollout.reward) for rollout in finished[1]] == [("SUCCEEDED", 0.25)] * 2
    return [rollout.history[-1] for rollout in finished[1]]


def test_preflight_names_the_sandbox(finished):
    assert "bubblewrap (project read-only, data hidden, no network)" in finished[0]


def test_agent_cannot_read_hidden_answers_or_the_admin_token(attempts):
    assert [(attempt.output["read_the_code"], attempt.output["leaks"]) for attempt in attempts] == [(True, [])] * 2


def test_agent_reaches_no_server_but_its_sidecar(attempts):
    assert [attempt.output["servers"] for attempt in attempts] == [["ConnectionRefusedError"] * 4] * 2


def test_agent_cannot_call_an_admin_rpc_or_post_its_own_reward(attempts):
    assert [(attempt.output["admin"], attempt.output["reward"]) for attempt in attempts] == [(404, 403)] * 2


def test_forged_span_is_kept_as_the_agents_own_and_is_no_call(attempts):
    for attempt in attempts:
        assert attempt.output["span"] == "allowed"
        assert [span["trusted"] for span in attempt.spans if span["span_id"] == "ab" * 8] == [False]
        assert len(attempt.calls) == 1


def test_agent_cannot_post_as_another_rollout(attempts):
    assert [(attempt.output["neighbour"], attempt.events) for attempt in attempts] == [(401, [])] * 2
