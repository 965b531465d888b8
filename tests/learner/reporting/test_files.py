import subprocess
import sys

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rollmesh.run.folder import RunFolder
from rollmesh_learner.reporting.files import RunFiles


def test_tensorboard_drops_the_steps_that_a_resumed_run_takes_again(tmp_path):
    for resumed_after, rewards in ((0, [0.25, 0.5, 0.75]), (1, [1.0])):
        files = RunFiles(RunFolder(tmp_path), resumed_after, {"val": 0})
        for step, reward in enumerate(rewards, resumed_after + 1):
            files.step({"step": step, "reward": reward, "seconds": {"training": 2}})

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(point.step, point.value) for point in board.Scalars("train/reward")] == [(1, 0.25), (2, 1.0)]
    assert set(board.Tags()["scalars"]) == {"train/reward", "train/seconds/training"}


def test_curves_that_cannot_be_written_hold_nothing_up_and_are_made_good_later(tmp_path):
    (tmp_path / "tensorboard").write_text("in the way")
    files = RunFiles(RunFolder(tmp_path), 0, {})
    for step in range(1, 31):
        if step == 30:
            (tmp_path / "tensorboard").unlink()
        files.step({"step": step, "reward": 1})

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [point.step for point in board.Scalars("train/reward")] == list(range(1, 31))


def test_writing_curves_does_not_load_torch(tmp_path):
    code = """
import pathlib, sys
from rollmesh.run.folder import RunFolder
from rollmesh_learner.reporting.files import RunFiles

RunFiles(RunFolder(pathlib.Path.cwd()), 0, {})
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
