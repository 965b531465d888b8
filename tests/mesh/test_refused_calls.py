"""A call that the gateway refuses shows wherever a person looks at a run."""

import pytest

from rollmesh.run.folder import RunFolder
from tests.support.project import Project

pytestmark = pytest.mark.slow


AGENT = """
import contextlib, os, urllib.error
from sdk import chat, request

def run(task):
    with contextlib.suppress(urllib.error.HTTPError):
        request(os.environ["ANTHROPIC_BASE_URL"] + "/api/event_logging/batch", {})
    answer = chat("Hello")
    for _ in range(2):
        with contextlib.suppress(urllib.error.HTTPError):
            chat("Hello", min_tokens=3)
    return answer
"""
MESSAGE = "`min_tokens` is not supported."
DESCRIBED = f"400 on /v1/chat/completions: {MESSAGE}"


def test_training_counts_refused_calls_and_warns_once_a_step(tmp_path):
    project = Project(tmp_path, AGENT, val_tasks=1, train={"steps": 1, "tasks_per_step": 1, "group_size": 2})
    printed = project.train().stdout
    [rollout, _] = project.json("rollouts", "list", project.run, "--split", "train")

    assert [line["refused_calls"] for line in project.metrics()] == [4]
    assert {line["refused_calls"] for line in RunFolder(project.run).lines("validation.jsonl")} == {2}
    warning = f"4 model calls were refused in 2 of 2 rollouts, such as {rollout['id']}, which got {DESCRIBED}"
    assert printed.count(warning) == 1
    [attempt] = project.json("rollouts", "show", project.run, rollout["id"])["history"]
    assert [(one["status"], one["route"], one["message"], one["calls_before"]) for one in attempt["refused_calls"]] == [
        (400, "/v1/chat/completions", MESSAGE, 1)
    ] * 2
    shown = project.rollmesh("rollouts", "show", project.run, rollout["id"]).stdout
    assert shown.index("Call 0") < shown.index("Refused: 2 calls") < shown.index(DESCRIBED)


def test_eval_counts_refused_calls_and_validate_names_one(tmp_path):
    project = Project(tmp_path, AGENT, val_tasks=1)
    result = project.json("eval", project.folder)
    assert (result["refused_calls"], result["val"]["held_out"]["refused_calls"]) == (2, 2)
    checked = project.rollmesh("validate", project.folder, status=2)
    assert DESCRIBED in checked.stdout + checked.stderr
