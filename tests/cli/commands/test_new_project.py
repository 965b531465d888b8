"""From `init` to an exported dataset, as someone with a new task would go."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.paths import ROOT
from tests.support.project import ROLLMESH, Project

pytestmark = pytest.mark.slow


LOOP = '''
from rollmesh import AgentLoop

def add(a: int, b: int = 0) -> int:
    """Add two numbers."""
    return a + b

class Adder(AgentLoop):
    system = "Add."
    max_turns = 3

    def get_tools(self, task):
        return [add, {"name": "shout", "parameters": SCHEMA}]

    async def shout(self, text):
        return {"loud": text.upper()}

    def run(self, task):
        return self.converse(task, [{"role": "user", "content": task["question"]}])

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
'''


def tool_calls(*calls):
    return "".join(f"<tool_call>{json.dumps({'name': name, 'arguments': args})}</tool_call>" for name, args in calls)


def test_tutorial_runs_from_init_to_a_checkpoint_that_loads(tmp_path, tiny_model):
    """Its commands as they are written, but for a model and a length that a test can afford."""
    from transformers import AutoModelForCausalLM

    script = "\n".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL))
    script = script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model))
    script = re.sub(r"(steps: |step-|--step )10\b", r"\g<1>2", script)
    env = Project(tmp_path / "unused").env
    env["PATH"] = f"{Path(ROLLMESH).parent}:{env['PATH']}"
    done = subprocess.run(["bash", "-e", "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("ok  rollout on the dummy engine") == 2
    run = tmp_path / "brief/runs/brief"
    assert any(json.loads(line)["updated"] for line in (run / "metrics.jsonl").open())
    assert AutoModelForCausalLM.from_pretrained(run / "checkpoints/step-2").num_parameters()
    assert (tmp_path / "brief/best.jsonl").read_text()


def test_init_replaces_no_file(tmp_path):
    project = Project(tmp_path)
    before = (tmp_path / "agent.py").read_text()
    assert "already has agent.py" in project.rollmesh("init", tmp_path, status=2).stderr
    assert (tmp_path / "agent.py").read_text() == before
    assert not (tmp_path / "tools.py").exists()


def test_validate_lists_every_problem_at_once(tmp_path):
    project = Project(tmp_path, "import nothing_of_the_kind", "def scor(task, output): pass", train={"stepz": 1})
    project.write("train.jsonl", "{\n")
    project.write("val.jsonl", "")
    listed = project.rollmesh("validate", tmp_path, status=2).stderr
    for part in ("5 problems", "train.stepz", "train.jsonl line 1", "has no tasks", "nothing_of_the_kind", "score"):
        assert part in listed


def test_validate_checks_the_tools_that_the_agent_sends(tmp_path):
    project = Project(tmp_path, LOOP + "SCHEMA['required'] = ['txt']", "def score(task, output): return 1")
    done = project.rollmesh("validate", tmp_path, "agent.entry=agent:Adder", "--json", status=2)
    assert json.loads(done.stdout)["problems"] == ["tool 'shout': it requires txt, which is not among its properties"]
    assert not (tmp_path / "runs").exists()


def test_agent_loop_runs_tools_returns_their_errors_and_stops_at_its_limit(tmp_path):
    first = tool_calls(("add", {"a": 2, "b": 3}), ("add", {"a": "x"}), ("shout", {"text": "hi"}), ("fly", {}))
    inference = {"engine": "dummy", "dummy": {"replies": [first, tool_calls(("add", {"a": 1}))]}}
    project = Project(tmp_path, LOOP, "def score(task, output): return task['n']", inference=inference)
    arguments = ["agent.entry=agent:Adder", "--samples", 2, "--log", tmp_path / "log"]
    result = project.json("eval", tmp_path, *arguments)
    logs = [[json.loads(line) for line in file.open()] for file in (tmp_path / "log").iterdir()]
    assert [[line["type"] for line in log] for log in logs] == [["rollout", "call", "call", "call"]] * 4
    conversation, tools = logs[0][0]["output"], logs[0][1]["tools"]
    five, wrong_type, loud, unknown, one = [message["content"] for message in conversation if message["role"] == "tool"]
    assert (five, loud, one, conversation[0]["content"]) == ("5", '{"loud": "HI"}', "1", "Add.")
    assert wrong_type.startswith("Error: ValidationError")
    assert unknown == "Error: there is no tool 'fly'. The tools are: add, shout."
    assert (tools[0]["function"]["description"], tools[0]["function"]["parameters"]["required"]) == (
        "Add two numbers.",
        ["a"],
    )
    assert (result["rollouts"], result["reward"], result["signal"], result["pass_at_k"]) == (
        4,
        0.5,
        0,
        {"1": 0.5, "2": 0.5},
    )
    assert result["completion_tokens"] == sum(call["completion_tokens"] for log in logs for call in log[1:])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    agent = "from sdk import chat\ndef run(task): return chat(task['question'], max_tokens=30)"
    project = Project(tmp_path_factory.mktemp("export"), agent, train={"steps": 1, "group_size": 4})
    project.train()
    return project


@pytest.mark.parametrize("kind", ["sft", "dpo", "kto"])
def test_trl_trains_a_step_on_each_exported_format(finished, kind, tiny_model, tmp_path):
    import datasets
    import trl

    threshold = [] if kind == "dpo" else ["--threshold", 0.4]
    finished.rollmesh("export", finished.run, "--format", kind, "--out", tmp_path / "data.jsonl", *threshold)
    rows = [json.loads(line) for line in (tmp_path / "data.jsonl").open()]
    grade = {}
    exec((finished.folder / "grader.py").read_text(), grade)

    def reward(messages):
        return grade["score"]({}, messages[-1]["content"])

    promise = {
        "sft": lambda row: reward(row["messages"]) >= 0.4,
        "dpo": lambda row: reward(row["chosen"]) > reward(row["rejected"]),
        "kto": lambda row: row["label"] == (reward(row["completion"]) >= 0.4),
    }
    assert all(map(promise[kind], rows))
    assert len(rows) == 16 if kind == "kto" else 2 <= len(rows) <= 4
    settings = getattr(trl, f"{kind.upper()}Config")(
        str(tmp_path), max_steps=1, per_device_train_batch_size=2, use_cpu=True, bf16=False, save_strategy="no"
    )
    data = datasets.Dataset.from_json(str(tmp_path / "data.jsonl"), cache_dir=str(tmp_path))
    trainer = getattr(trl, f"{kind.upper()}Trainer")(model=str(tiny_model), args=settings, train_dataset=data)
    assert 0 < trainer.train().training_loss < 100


def test_env_and_completion_answer(finished):
    found = finished.json("env")
    assert found["envoy"].startswith("1.")
    assert "rollmesh" in found["packages"]
    words = {"_ROLLMESH_COMPLETE": "complete_bash", "COMP_WORDS": "rollmesh rollouts s", "COMP_CWORD": "2"}
    assert finished.rollmesh(env=words).stdout.split() == ["show"]


def test_gym_agent_posts_the_return_of_its_episode(tmp_path):
    settings = ["inference.engine=dummy", "runner.kind=local", "mesh.scheduler=null", f"run.dir={tmp_path}/run"]
    (tmp_path / "lakes.jsonl").write_text('{"lake": ["SFG"]}\n{"lake": ["SHG"]}\n')
    settings += ["inference.dummy.replies=[right]", f"data.val={tmp_path}/lakes.jsonl"]
    result = Project(tmp_path / "unused").json("eval", ROOT / "examples/gym", *settings)
    assert (result["scored"], result["reward"]) == (2, 0.5)
