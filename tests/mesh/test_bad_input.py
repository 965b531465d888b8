"""Each mistake ends in exit status 2 and one message, with nothing written or lost."""

import json

import pytest

from tests.support.project import Project


def refusal(project, *arguments, command="train"):
    done = project.rollmesh(command, project.folder, *arguments, status=2)
    assert "Traceback" not in done.stdout + done.stderr
    assert done.stderr.count("error:") == 1
    return done.stderr


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ({}, ["train.stesp=1"], "Did you mean train.steps?"),
        ({}, ["data.train=missing.jsonl"], "missing.jsonl"),
        ({"train.jsonl": '{"answer": 1}\n{"answer": "open\n'}, [], "train.jsonl line 2"),
        ({"agent.py": "\nimport no_such_library\n"}, [], "No module named 'no_such_library' (agent.py line 2)"),
        ({"agent.py": "def run(a, b): pass"}, [], "takes the task or nothing"),
        ({}, ["agent.command=[no-such-program]"], "agent.command: 'no-such-program' is not a program"),
        ({}, ["agent.env.A={{ task.answer }}"], "agent.env.A: 'dict object' has no attribute 'answer'"),
        ({}, ["grader.entry=grader:scor"], "scor"),
        ({}, ["learner.backend=torch"], "cannot learn from `dummy`"),
        ({}, ["inference.engine=torch", "model.name=./nowhere"], "nowhere is not a folder"),
        ({}, ["run.dir=."], "is not a run folder"),
        ({}, ["run.dir=.", "--overwrite"], "is not a run folder"),
        ({}, ["--resume", "--overwrite"], "not both"),
    ],
)
def test_mistake_is_refused_before_any_work(tmp_path, files, arguments, message):
    project = Project(tmp_path)
    for name, text in files.items():
        project.write(name, text)
    assert message in refusal(project, *arguments)
    assert not (tmp_path / "runs").exists()


def test_missing_project_and_run_are_named(tmp_path):
    project = Project(tmp_path)
    assert "No such file" in project.rollmesh("train", tmp_path / "nowhere", status=2).stderr
    assert "not a run folder" in project.rollmesh("rollouts", "list", tmp_path, status=2).stderr
    assert "data.val" in refusal(project, "data.val=null", command="eval")


@pytest.mark.slow
def test_existing_run_is_never_lost_to_a_start_that_fails(tmp_path):
    project = Project(tmp_path)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/config.json").write_text("{}")
    project.train("train.steps=1")
    before = contents(project.run)
    assert "a run is already there" in refusal(project)
    assert "train.group_size was 2, and is now 3" in refusal(project, "--resume", "train.group_size=3")
    assert "model.name" in refusal(project, "--overwrite", "model.name=./broken", "inference.engine=torch")
    project.write("train.jsonl", '{"question": "another", "answer": 1}\n')
    assert "data.train was '8 tasks" in refusal(project, "--resume")
    assert contents(project.run) == before

    assert "there is no rollout 'x'" in project.rollmesh("rollouts", "show", project.run, "x", status=2).stderr
    assert "not live" in project.rollmesh("run", "pause", project.run, status=2).stderr
    (project.run / "run.json").write_text(json.dumps({"rollmesh_run_format": 99, "id": "x"}))
    assert "format 99" in refusal(project, "--resume")
    assert "format 99" in project.rollmesh("status", project.run, status=2).stderr

    project.train("--overwrite")
    assert [line["step"] for line in project.metrics()] == [1, 2]
    assert not (project.run / ".replaced").exists()
