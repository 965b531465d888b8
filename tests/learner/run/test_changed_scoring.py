"""A resume after the grader, a validation set or the way of validating has changed."""

import asyncio
import json
import shutil

import pytest

from rollmesh import Client
from rollmesh.run.folder import RunFolder
from rollmesh_cli.report.page import write_report
from tests.support.paths import FIXTURES
from tests.support.project import Project
from tests.support.simulated import mesh_of, train, training, until

# The agent returns its place in its group, so rewards differ within each, and a validation scores SCALE.
GRADER = """
from scale import SCALE

def score(task, output):
    return SCALE * (1 + output)
"""


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path, grader_code=GRADER)
    made.write("scale.py", "SCALE = 100")
    return made


async def agent(me):
    await me.chat()
    return int(me.claims.rollout_id.rpartition("-")[2])


def validations(project):
    return [(line["split"], line["step"], line["reward"]) for line in RunFolder(project.run).lines("validation.jsonl")]


async def test_new_grader_scores_the_waiting_rollouts_and_is_compared_only_with_itself(project, caplog):
    settings = ["train.shuffle=false", "train.max_staleness=2", "run.checkpoint_every=1", "run.keep_checkpoints=1"]
    settings += ["train.steps=4", "eval.every=1"]

    async def stuck_at_one_task(me):
        return await (asyncio.Event().wait() if me.task["question"] == "train question 7" else agent(me))

    async with training(mesh_of(project, *settings), stuck_at_one_task) as run:
        await until(lambda: len(validations(project)) == 4, run)
        with await asyncio.to_thread(Client, project.run) as client:
            while len(await asyncio.to_thread(lambda: list(client.rollouts(split="train", state="SUCCEEDED")))) < 14:
                await asyncio.sleep(0.05)
    project.write("scale.py", "SCALE = 1")
    await train(mesh_of(project, *settings), agent)

    assert "scale.py" in caplog.text
    assert [line["reward"] for line in project.metrics()] == [150, 150, 150, 1.5]
    assert [(step, reward) for _, step, reward in validations(project)[3:]] == [(3, 100), (3, 1), (4, 1)]
    assert project.summary()["val"] == {"held_out": {"first": 1, "last": 1}}
    assert project.summary()["best_checkpoint"].endswith("step-4")
    assert (project.run / "checkpoints/step-3").exists(), "the best by the old grader is not thrown away"
    assert project.summary()["rollouts"]["cancelled"] == 2

    await asyncio.to_thread(write_report, str(project.run), project.folder / "report.html")
    page = (project.folder / "report.html").read_text()
    assert "held_out: 1 → 1" in page
    assert "100 → 1<" not in page


async def test_only_the_sets_that_changed_or_are_new_get_a_baseline(project, caplog):
    project.write("other.jsonl", json.dumps({"question": "other", "answer": ""}))
    sets = "data.val={held_out: val.jsonl, other: other.jsonl%s}"
    await train(mesh_of(project, "train.steps=1", sets % ""), agent)
    project.write("other.jsonl", json.dumps({"question": "edited", "answer": ""}))
    await train(mesh_of(project, "train.steps=2", sets % ", added: val.jsonl"), agent)
    assert "other" in caplog.text
    assert "held_out" not in caplog.text
    later = [(split, step) for split, step, _ in validations(project)[4:]]
    assert later == [("other", 1), ("added", 1), ("held_out", 2), ("other", 2), ("added", 2)]


@pytest.mark.parametrize("change", ["grader={entry: 'grader:score', weight: 2}", "data.val={held_out: train.jsonl}"])
async def test_change_since_the_last_release_is_found_too(project, change):
    shutil.copytree(FIXTURES / "format-1", project.run)
    await train(mesh_of(project, "train.steps=3", change), agent)
    assert [step for _, step, _ in validations(project)] == [0, 2, 2, 3]
    assert project.summary()["val"]["held_out"]["first"] >= 100


@pytest.mark.slow
def test_command_says_what_changed_even_when_no_step_is_left(tmp_path):
    project = Project(tmp_path)
    project.train()
    project.write("grader.py", "def score(task, output):\n    return 7\n")
    done = project.train("--resume")
    assert "grader.py" in done.stdout + done.stderr
    assert "7.000 -> 7.000" in done.stdout
