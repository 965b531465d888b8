import importlib.util
import json
import os
import socket
import subprocess

import pytest

from tests.support import simulated
from tests.support.project import ROLLMESH, Project

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="the `wandb` extra is not installed")


def test_offline_run_has_the_curves_and_sample_conversations(finished):
    (run,) = (finished.run / "wandb").glob("offline-run-*")
    log = next(run.glob("*.wandb")).read_bytes()
    assert b"train/reward" in log
    assert b"val/held_out/reward" in log
    table = json.loads(next(run.rglob("conversations*.table.json")).read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [(row["step"], row["reward"]) for row in rows] == [(1, 0), (1, 1)]
    assert all(row["conversation"].startswith("user: train question") for row in rows)


def test_missing_login_is_reported_before_anything_starts(tmp_path):
    project = Project(tmp_path, wandb={"project": "tests"})
    env = {name: value for name, value in project.env.items() if not name.startswith("WANDB_")}
    with socket.create_server(("127.0.0.1", 0)) as unused:
        env |= {"HOME": str(tmp_path), "NETRC": os.devnull, "WANDB_ERROR_REPORTING": "false"}
        env["WANDB_BASE_URL"] = f"http://127.0.0.1:{unused.getsockname()[1]}"
        done = subprocess.run([ROLLMESH, "train", tmp_path], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 2, done.stderr
    assert "wandb login" in done.stderr
    assert not project.run.exists()


async def test_failure_of_wandb_does_not_stop_training(tmp_path, monkeypatch, caplog):
    def broken(self):
        raise ConnectionError("it is down")

    monkeypatch.setattr("rollmesh_learner.reporting.wandb_log.WandbLog._start", broken)
    project = Project(tmp_path, grader=None, wandb={"project": "tests"})
    await simulated.train(simulated.mesh_of(project))
    assert project.summary()["complete"]
    assert "Weights & Biases gets no more of this run, which goes on: ConnectionError: it is down" in caplog.text
