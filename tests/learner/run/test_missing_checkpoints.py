"""A resume never starts over, or goes back, because checkpoints are not where they were saved."""

import asyncio
import json
import shutil

import pytest

from rollmesh.errors import UsageError
from tests.support.paths import FIXTURES
from tests.support.project import Project
from tests.support.simulated import mesh_of, train, training, until

SETTINGS = ["run.checkpoint_every=1", "train.steps=3"]


def contents(run):
    """Without run.json, which a copy's scheduler gives an ID of its own."""
    files = (file for file in run.rglob("*") if file.suffix in (".json", ".jsonl", ".yaml"))
    return {file: file.read_bytes() for file in files if file.name != "run.json"}


def released_run(folder):
    project = Project(folder)
    shutil.copytree(FIXTURES / "format-1", project.run)
    return project


async def test_resume_is_refused_while_the_last_checkpoint_is_away_unless_told_to_go_back(tmp_path):
    project = Project(tmp_path, grader=None, data={"train": "train.jsonl"})
    await train(mesh_of(project, *SETTINGS))
    (project.run / "summary.json").unlink()  # as after a crash
    for step, left in ((3, "step 2"), (2, "none")):
        (project.run / f"checkpoints/step-{step}").rename(tmp_path / f"step-{step}")
        before = contents(project.run)
        with pytest.raises(UsageError, match=rf"checkpoints/step-3 is missing.*{left}.*Put it back"):
            await train(mesh_of(project, *SETTINGS))
        assert contents(project.run) == before

    (tmp_path / "step-2").rename(project.run / "checkpoints/step-2")
    (project.run / "last_checkpoint").write_text("2\n")
    kept = project.metrics()[:2]
    await train(mesh_of(project, *SETTINGS))
    assert project.metrics()[:2] == kept
    assert [line["step"] for line in project.metrics()] == [1, 2, 3]


@pytest.mark.parametrize("released", [False, True])
async def test_run_that_crashed_before_its_first_checkpoint_resumes(tmp_path, released):
    project = Project(tmp_path, grader=None, data={"train": "train.jsonl"})

    async def stuck_in_the_third_step(me):
        await (asyncio.Event().wait() if me.task["n"] >= 4 else me.play())

    settings = ["train.steps=3", "train.shuffle=false"]
    async with training(mesh_of(project, *settings), stuck_in_the_third_step) as run:
        await until(lambda: len(project.metrics()) == 2, run)
    if released:
        (project.run / "last_checkpoint").unlink(missing_ok=True)
    await train(mesh_of(project, *settings))
    assert [line["step"] for line in project.metrics()] == [1, 2, 3]


@pytest.mark.parametrize("evidence", ["summary.json", "validation.jsonl", "config.yaml"])
async def test_folder_of_the_last_release_tells_that_it_had_a_checkpoint(tmp_path, evidence):
    project = released_run(tmp_path)
    shutil.rmtree(project.run / "checkpoints")
    for name in {"summary.json", "validation.jsonl"} - {evidence}:
        (project.run / name).unlink()
    if evidence == "config.yaml":
        config = project.run / "config.yaml"
        config.write_text(config.read_text().replace("checkpoint_every: 10", "checkpoint_every: 1"))
    before = contents(project.run)
    with pytest.raises(UsageError, match=r"checkpoints/step-\d is missing"):
        await train(mesh_of(project, "train.steps=3"))
    assert contents(project.run) == before


def test_command_refuses_before_it_changes_anything(tmp_path):
    project = released_run(tmp_path)
    (project.run / "checkpoints").rename(tmp_path / "elsewhere")
    before = contents(project.run)
    assert "checkpoints/step-2 is missing" in project.train("--resume", "train.steps=3", status=2).stderr
    assert contents(project.run) == before
    assert json.loads((project.run / "summary.json").read_text())["complete"]
