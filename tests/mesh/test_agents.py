"""Agents of every kind and temper, as processes behind real Envoy."""

import json
import re
import shutil

import pytest
from google.rpc.status_pb2 import Status

from rollmesh import Client, limits
from tests.support.project import Project

AGENT = """
import asyncio, json, os, random, re, sys, urllib.error, urllib.request
import numpy as np
from openai import OpenAI
from sdk import chat, post, request

client = OpenAI()
KEY_AT_IMPORT = os.environ["OPENAI_API_KEY"]


def status(action):
    try:
        action()
    except urllib.error.HTTPError as error:
        return error.code
    return 200


def sdk_at_module_level(task):
    stream = client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "hi"}], stream=True)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    print("to stdout")
    print("to stderr", file=sys.stderr)
    return {"text": text, "own_key": KEY_AT_IMPORT == os.environ["OPENAI_API_KEY"]}


async def asynchronous(task):
    await asyncio.sleep(0)
    return chat("hi")


def raises(task):
    chat("before the crash")
    return 1 / 0


def raises_the_unspeakable(task):
    raise type("Unspeakable", (Exception,), {"__str__": lambda self: 1 / 0})


def exits(task):
    sys.exit(3)


def dice(task):
    return [random.random(), np.random.random()]


def looks_for_the_answer(task):
    needle = ("secret-" + "val").encode()
    found = needle in json.dumps([task, dict(os.environ), open(os.environ["ROLLMESH_TASK_FILE"]).read()]).encode()
    copies = 0
    with open("/proc/self/maps") as maps, open("/proc/self/mem", "rb", 0) as memory:
        for start, end, mode in [(*line.split()[0].split("-"), line.split()[1]) for line in maps]:
            if mode.startswith("rw"):
                memory.seek(int(start, 16))
                copies += len(re.findall(needle + rb"-[0-9]", memory.read(int(end, 16) - int(start, 16))))
    return {"in_inputs": found, "in_memory": copies, "secrets": sorted(n for n in os.environ if "SECRET" in n)}


def misbehaves(task):
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    return [
        status(lambda: post("reward", {"value": 1})),
        status(lambda: request(os.environ["ROLLMESH_EVENT_URL"], ["no", "event"])),
        status(lambda: request(url, {"messages": "none"})),
        status(lambda: post("note", "x" * 2_000_000)),
    ]


def posts_its_output(task):
    post("agent_output", {"value": "posted"})
    return "returned"


def floods(task):
    print("first\\n" + "x" * 3_000_000 + "\\nlast")
    return "y" * task["size"]


def traces_itself(task):
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider, export

    provider = TracerProvider()
    provider.add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter()))
    provider.get_tracer("agent").start_span("over grpc").end()
    span = {"traceId": "ab" * 16, "spanId": "cd" * 8, "name": "model call"}
    batch = {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}
    request(os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] + "/v1/traces", batch)
    headers = {"traceparent": "00-" + "1" * 32 + "-" + "2" * 16 + "-00", "grpc-timeout": "1n"}
    client.chat.completions.create(model="m", messages=[{"role": "user", "content": "hi"}], extra_headers=headers)
    try:
        urllib.request.urlopen(os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] + "/v1/traces", b"no protobuf")
    except urllib.error.HTTPError as error:
        return error.read().hex()


def get(url, key=None):
    headers = {"authorization": "Bearer " + (key or os.environ["AGL_KEY"])}
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as reply:
        return json.load(reply)


def own_url():
    return os.environ["AGL_EVENT_URL"].partition("/attempt/")[0]


def reads_its_rollout(task):
    request(os.environ["AGL_EVENT_URL"], {"event_type": "note", "data": {}})
    refusals = [
        status(lambda: get(own_url() + "0")),
        status(lambda: get(own_url(), key="wrong")),
        status(lambda: request(own_url(), {"input": 1})),
        status(lambda: get(own_url().rpartition("/")[0])),
    ]
    return {"url": os.environ["AGL_EVENT_URL"], "read": get(own_url() + "?x=1"), "refusals": refusals}


def large_task(task):
    return [len(task["text"]), os.environ["TEXT"] == task["text"]]


def reads_its_large_task(task):
    return get(own_url())["rollout"]["input"] == task


def run(task):
    return globals()[task["do"]](task)
"""
GRADER = """
def score(task, output, rollout):
    assert task["answer"].startswith("secret-")
    return len(rollout.messages) + rollout.calls / 10
"""
TASKS = {
    name: {"do": name}
    for name in [
        "sdk_at_module_level",
        "asynchronous",
        "raises",
        "raises_the_unspeakable",
        "exits",
        "dice",
        "looks_for_the_answer",
        "misbehaves",
        "posts_its_output",
        "traces_itself",
        "reads_its_rollout",
    ]
} | {
    "reads_its_large_task": {"do": "reads_its_large_task", "tests": ["x" * 100] * 60_000},
    "dice_again": {"do": "dice"},
    "floods": {"do": "floods", "size": 10},
    "floods_output": {"do": "floods", "size": limits.OUTPUT_BYTES + 1},
    "large_task": {"do": "large_task", "text": "{{ 7 * 7 }} é\n" + "x" * 1_000_000},
}


def evaluate(project, tasks, *overrides):
    rows = [{"text": "", "answer": f"secret-val-{n}", **task} for n, task in enumerate(tasks)]
    project.write("val.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows))
    result = project.json("eval", project.folder, *overrides)
    with Client(result["run"]) as client:
        return result, [client.rollout(rollout.id) for rollout in client.rollouts()]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    agent = {"entry": "agent:run", "env": {"TEXT": "{{ task.text }}"}}
    return evaluate(Project(tmp_path_factory.mktemp("with space"), AGENT, GRADER, agent=agent), TASKS.values())


@pytest.fixture
def ran(outcome):
    return {name: rollout.history[-1] for name, rollout in zip(TASKS, outcome[1], strict=True)}


def test_client_made_at_import_works_and_its_streamed_call_is_delivered(ran):
    attempt = ran["sdk_at_module_level"]
    assert attempt.output == {"text": attempt.calls[0].reply["content"], "own_key": True}
    assert [call.delivered for call in attempt.calls] == [True]
    assert sorted(attempt.log.splitlines()) == ["to stderr", "to stdout"]
    assert attempt.reward == ran["asynchronous"].reward == 2.1


def test_agent_that_crashes_is_not_retried_or_scored_and_its_calls_are_kept(ran, outcome):
    crashed = ran["raises"]
    assert (crashed.id[-2:], crashed.fault, crashed.reward, len(crashed.calls)) == (".1", "agent", None, 1)
    assert re.fullmatch(r"ZeroDivisionError: division by zero \(agent.py line \d+\)", crashed.error)
    assert "Traceback" in crashed.log
    assert (ran["exits"].cause, ran["exits"].error) == ("exit_status", "the agent exited with status 3")
    result, rollouts = outcome
    rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    assert (result["rollouts"], result["failed"], result["scored"]) == (len(TASKS), 4, len(TASKS) - 4)
    assert result["reward"] == pytest.approx(sum(rewards) / len(TASKS))


def test_warm_agents_do_not_share_their_random_numbers(ran):
    assert len({*ran["dice"].output, *ran["dice_again"].output}) == 4


def test_hidden_field_is_in_no_file_variable_or_inherited_memory(ran):
    found = ran["looks_for_the_answer"].output
    assert (found["in_inputs"], found["secrets"]) == (False, [])
    assert found["in_memory"] == 0


def test_bad_requests_are_refused_and_the_rollout_goes_on(ran):
    assert ran["misbehaves"].output == [403, 400, 400, 413]
    assert ran["misbehaves"].reward == 0


def test_posted_output_goes_before_the_returned_one(ran):
    assert ran["posts_its_output"].output == "posted"


def test_log_is_cut_in_the_middle_and_an_output_is_never_cut(ran):
    log = ran["floods"].log
    assert re.fullmatch(r"first\nx+\n\[[\d,]+ bytes left out\]\nx+\nlast\n", log)
    assert len(log) < limits.LOG_BYTES + 100
    assert (ran["floods"].output, ran["floods_output"].cause) == ("y" * 10, "output_too_large")


def test_attempt_is_one_trace_whatever_headers_and_spans_the_agent_sends(ran):
    attempt = ran["traces_itself"]
    spans = {(span["name"], span["trusted"]): span for span in attempt.spans}
    root = spans.pop(("attempt", True))
    assert {("model call", True), ("model call", False), ("over grpc", False), ("grader", True)} <= spans.keys()
    assert {span["parent_span_id"] for span in spans.values()} == {root["span_id"]}
    assert {span["attributes"]["rollmesh.rollout.id"] for span in attempt.spans} == {attempt.id.removesuffix(".1")}
    assert [(call.span_id, call.delivered) for call in attempt.calls] == [(spans["model call", True]["span_id"], True)]


def test_spans_that_cannot_be_read_are_refused_in_otlps_own_form(ran):
    assert "not an OTLP trace request" in Status.FromString(bytes.fromhex(ran["traces_itself"].output)).message


def test_agent_reads_its_own_rollout_as_in_agent_lightning_without_hidden_fields(ran):
    attempt = ran["reads_its_rollout"]
    rollout_id, rollout = attempt.id.removesuffix(".1"), attempt.output["read"]["rollout"]
    assert attempt.output["url"].endswith(f"/api/rollouts/{rollout_id}/attempt/1/events")
    assert (rollout["rollout_id"], rollout["is_train"]) == (rollout_id, False)
    assert rollout["input"] == {"text": "", "do": "reads_its_rollout"}
    assert "secret" not in json.dumps(attempt.output)
    assert attempt.output["refusals"] == [403, 401, 405, 404]
    assert (attempt.events, attempt.calls) == ([{"event_type": "note", "data": {}}], [])
    assert ran["reads_its_large_task"].output is True


def test_megabyte_task_arrives_whole_and_stays_text(ran):
    assert ran["large_task"].output == [len(TASKS["large_task"]["text"]), True]


@pytest.mark.skipif(not shutil.which("sh"), reason="there is no shell")
def test_command_gets_its_task_and_what_it_prints_is_its_output(tmp_path):
    script = 'echo "$LIST"; cat "$ROLLMESH_TASK_FILE"; echo; echo noise >&2; test "$N" = 0'
    agent = {"command": ["sh", "-c", script], "env": {"LIST": "{{ task.items }}", "N": "{{ task.n }}"}}
    project = Project(tmp_path, agent=agent)
    _, (good, bad) = evaluate(project, [{"n": n, "items": ["$(id)", True, None]} for n in range(2)])
    listed, task = good.history[0].output.split("\n")
    assert (listed, json.loads(task)) == ('["$(id)", true, null]', {"text": "", "n": 0, "items": ["$(id)", True, None]})
    assert (bad.state, bad.cause) == ("FAILED", "exit_status")


def test_class_posts_its_own_reward_and_the_last_valid_one_counts(tmp_path):
    code = """
    import contextlib, json, os
    from sdk import post

    class Agent:
        def run(self):
            for value in json.loads(os.environ["REWARDS"]):
                with contextlib.suppress(OSError):
                    post("reward", {"value": float("nan") if value == "nan" else value})
    """
    agent = {"entry": "agent.py:Agent", "env": {"REWARDS": "{{ task.rewards }}"}}
    tasks = [{"rewards": rewards} for rewards in ([1, 0.25], ["nan"], ["1"], [])]
    result, rollouts = evaluate(Project(tmp_path, code, agent=agent, grader=None), tasks)
    assert [(rollout.reward, rollout.cause) for rollout in rollouts] == [
        (0.25, None),
        *[(None, "no_reward_posted")] * 3,
    ]
    assert result["reward"] == 0.25


def test_task_that_always_hangs_times_out_is_named_and_leaves_no_process(tmp_path):
    code = """
    import os, subprocess, time

    def run(task):
        if task["n"] == 1:
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            print("hanging")
            time.sleep(600)
        return "done"
    """
    project = Project(tmp_path, code, agent={"entry": "agent:run", "timeout": 5}, data={"train": "train.jsonl"})
    with project.training("train.steps=1", "train.shuffle=false", "runner.sandbox=none") as process:
        assert process.wait() == 0
    assert re.search(r"2 of 4 rollouts have no reward \(timeout\), such as \S+ on train task 1:", project.printed)
    assert [(line["scored"], line["failed"]) for line in project.metrics()] == [(2, 2)]
    with Client(project.run) as client:
        assert client.rollout(next(client.rollouts(state="failed")).id).history[0].log == "hanging\n"
    assert not project.processes()


def test_warm_start_skips_libraries_that_would_behave_differently(tmp_path):
    libraries = tmp_path / "site"
    libraries.mkdir()
    (libraries / "plain.py").write_text("import os\nPID = os.getpid()\n")
    (libraries / "nosy.py").write_text("import os\nROLLOUT = os.environ.get('ROLLMESH_ROLLOUT_ID')\n")
    (libraries / "late.py").write_text("import os\nMODE = os.environ.get('MODE')\n")
    code = """
    import os, plain, nosy
    os.environ["MODE"] = "set first"
    import late

    def run():
        return [plain.PID != os.getpid(), nosy.ROLLOUT == os.environ["ROLLMESH_ROLLOUT_ID"], late.MODE]
    """
    agent = {"entry": "agent:run", "env": {"PYTHONPATH": str(libraries)}}
    project = Project(tmp_path / "project", code, "def score(task, output): return 0", agent=agent)
    _, [rollout] = evaluate(project, [{}], "runner.sandbox=none")
    assert rollout.history[0].output == [True, True, "set first"]
