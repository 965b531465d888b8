"""Large, deep and odd values go through one run. Limits count their UTF-8 bytes, and every reader shows them."""

import json

import pytest

from rollmesh import Client, limits
from rollmesh.client.views import log_lines
from rollmesh_cli.export.files import write_lines
from rollmesh_cli.export.trl_formats import Conversations
from rollmesh_cli.output import tables
from rollmesh_cli.output.terminal import print_json, say
from tests.support.project import Project

VALUES = f"""
import functools

def nested(depth, core=0):
    return functools.reduce(lambda inner, _: [inner], range(depth), core)

OUTPUTS = {{
    "cyrillic": lambda: "ж" * ({limits.OUTPUT_BYTES} // 2),
    "escapes": lambda: {{"patch": '"\\n\\\\\\x01' * ({limits.OUTPUT_BYTES} // 4 - 4)}},
    "one_byte_over": lambda: "ж" * ({limits.OUTPUT_BYTES} // 2) + "!",
    "deep": lambda: nested(600),
    "deep_and_wide": lambda: nested(600, [0] * 20_000),
    "deepest": lambda: nested(930),
    "surrogate": lambda: ["\\ud800 \\x00 \\x1b[2J \\\\ud800", 2**70],
}}
ARGUMENTS = ["[" * 5000 + "]" * 5000, '{{"x": NaN}}', '{{"x": 1e999}}', '{{"x": "\\\\ud800"}}', '{{"x": 1}}']
"""
AGENT = f"""
import os, urllib.error
from sdk import post, request
from values import ARGUMENTS, OUTPUTS, nested

def answer(data):
    try:
        post("note", data)
    except urllib.error.HTTPError as error:
        return f"{{error.code}} {{error.read().decode()}}"
    return "200"

def run(task):
    calls = [{{"id": str(n), "type": "function", "function": {{"name": "f", "arguments": text}}}}
             for n, text in enumerate(ARGUMENTS)]
    messages = [{{"role": "user", "content": "hi"}}, {{"role": "assistant", "tool_calls": calls}}]
    messages += [{{"role": "tool", "tool_call_id": call["id"], "content": "done"}} for call in calls]
    request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", {{"model": "m", "messages": messages}})
    post("reward", {{"value": 1}})
    if task["do"] == "events":
        size = {limits.EVENT_BYTES} // 2
        return [answer(data) for data in ("ж" * (size - 9), '"\\n' * (size - 9), "ж" * size, nested(254), nested(255))]
    return OUTPUTS.get(task["do"], str)()
"""
values = {}
exec(VALUES, values)
OUTPUTS = values["OUTPUTS"]
TASKS = {name: {"do": name} for name in (*OUTPUTS, "events")} | {
    "large_task": {"do": "", "text": "ж" * (3 * limits.MIB), "deep": values["nested"](99)}
}


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    train = {"steps": 1, "tasks_per_step": len(TASKS), "group_size": 2, "shuffle": False}
    project = Project(tmp_path_factory.mktemp("values"), AGENT, grader=None, data={"train": "train.jsonl"}, train=train)
    project.write("values.py", VALUES)
    project.write("train.jsonl", "".join(f"{json.dumps(task)}\n" for task in TASKS.values()))
    project.train()
    return project


@pytest.fixture(scope="module")
def client(project):
    with Client(project.run) as client:
        yield client


@pytest.fixture(scope="module")
def ran(client):
    return {name: client.rollout(next(client.rollouts(task_index=n)).id) for n, name in enumerate(TASKS)}


@pytest.mark.parametrize("name", ["cyrillic", "escapes", "deep", "surrogate"])
def test_output_within_the_limit_is_kept_exactly(ran, name):
    assert ran[name].cause is None
    same = ran[name].history[0].output == OUTPUTS[name]()
    assert same


def test_output_of_one_byte_more_is_too_large(ran):
    assert ran["one_byte_over"].cause == "output_too_large"


def test_task_counts_as_its_text_however_its_file_spells_it(ran):
    same = ran["large_task"].task == TASKS["large_task"]
    assert same


def test_event_counts_as_its_text_and_a_refusal_names_the_limit(ran):
    cyrillic, escapes, over, deep, too_deep = ran["events"].history[0].output
    assert (cyrillic, escapes, deep) == ("200", "200", "200")
    assert over.startswith("413") and "1,048,576 bytes in an event" in over
    assert too_deep.startswith("400") and "254 levels" in too_deep


def test_output_too_deep_for_pythons_own_tools_is_given_as_its_json(ran):
    assert ran["deepest"].history[0].output == "[" * 930 + "0" + "]" * 930


@pytest.mark.parametrize("name", TASKS)
def test_every_rollout_can_be_shown_and_logged(ran, name, capsys, tmp_path):
    say(tables.rollout(ran[name], None))
    assert "\x1b" not in capsys.readouterr().out
    print_json(ran[name])
    write_lines(tmp_path / "log", log_lines(ran[name]))
    shown, logged = capsys.readouterr().out, (tmp_path / "log").read_text().partition("\n")[0]
    same = strict(shown)["history"][0]["output"] == strict(logged)["output"] == ran[name].history[0].output
    assert same
    assert name != "deep_and_wide" or len(shown) < 200_000


@pytest.mark.parametrize("kind", ["sft", "kto"])
def test_export_keeps_as_text_the_arguments_that_other_readers_would_refuse(client, kind, tmp_path):
    write_lines(tmp_path / "rows", getattr(Conversations(client, "train", None), kind)())
    row = strict((tmp_path / "rows").read_text().partition("\n")[0])
    calls = (row.get("messages") or row["prompt"])[1]["tool_calls"]
    assert [call["function"]["arguments"] for call in calls] == [*values["ARGUMENTS"][:-1], {"x": 1}]


@pytest.mark.slow
def test_commands_show_them_in_any_terminal(project, ran, tmp_path):
    assert project.json("rollouts", "show", project.run, ran["deep"].id)["history"][0]["output"] == OUTPUTS["deep"]()
    shown = project.rollmesh("rollouts", "show", project.run, ran["cyrillic"].id, env={"PYTHONIOENCODING": "ascii"})
    assert "\\u0436" in shown.stdout
    project.rollmesh("report", project.run, "--out", tmp_path / "report.html", "--pass-reward", 2)
    project.rollmesh("export", project.run, "--format", "tokens", "--out", tmp_path / "tokens.jsonl")
    project.rollmesh("eval", project.folder, "data.val=train.jsonl", "--log", tmp_path / "log")
    assert len(list((tmp_path / "log").glob("*.jsonl"))) == len(TASKS)
