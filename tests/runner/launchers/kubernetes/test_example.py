"""The sandbox example's tools, tasks and graders. Here its agent runs locally, with a scripted model."""

import json

import pytest

from tests.support.paths import ROOT
from tests.support.project import Project

pytestmark = pytest.mark.slow


EXAMPLE = ROOT / "examples" / "llm_in_sandbox"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_agent_solves_a_task_with_its_tools(tmp_path):
    task = json.loads((EXAMPLE / "data" / "mixed" / "train_verl.json").read_text())[2]
    (tmp_path / "task.jsonl").write_text(json.dumps(task))
    answer = task["reward_model"]["ground_truth"]
    replies = [
        call("edit_file", path="total.py", old="not there", new=""),
        call("edit_file", path="total.py", old="n * 2", new="n * n"),
        call("shell", command="python total.py"),
        call("submit", answer=answer),
    ]
    project = Project(tmp_path / "home")
    settings = ["runner.kind=local", "agent.entry=agent/agent.py:run", "inference.engine=dummy"]
    settings += [f"inference.dummy.replies={json.dumps(replies)}", "inference.max_tokens=1000"]
    result = project.json("eval", EXAMPLE, *settings, f"data.val={tmp_path}/task.jsonl", f"run.dir={project.run}")
    assert result["reward"] == 1.1
    (rollout,) = project.json("rollouts", "list", result["run"])
    messages = project.json("rollouts", "show", result["run"], rollout["id"])["history"][0]["calls"][-1]["messages"]
    assert [message["content"] for message in messages if message["role"] == "tool"] == [
        "error: the old text occurs 0 times in total.py, not once",
        "wrote total.py",
        f"{answer}\n",
    ]
