"""The time that devices sampled, learned and stood idle: how it is measured, and how the report divides it."""

import asyncio
import shutil
import threading

import pytest

from rollmesh.gpus.device_names import engine_devices, learner_devices
from rollmesh.run.folder import RunFolder
from rollmesh.run.usage import Usage
from rollmesh_cli.report.devices import DeviceTime, device_times
from rollmesh_cli.report.page import write_report
from tests.support.gpu_machine import project
from tests.support.paths import FIXTURES
from tests.support.project import Project
from tests.support.simulated import CountingBackend, mesh_of, train

SECONDS = {"rollouts": 50, "training": 30, "publishing": 4, "validating": 10, "saving": 6}
IN_STEP = {"rollouts": 40, "validating": 8}
OVERLAPPING = {**IN_STEP, "training": 25, "publishing": 1}


def usage_of(config, sampling):
    devices = {"engine_devices": engine_devices(config), "learner_devices": learner_devices(config)}
    return Usage(**devices, seconds=SECONDS, sampling_seconds=sampling)


@pytest.mark.parametrize(
    ("config", "sampling", "rows"),
    [
        (
            project({"replicas": 4, "colocate": True}, {"workers": 4}),
            IN_STEP,
            [("4 GPUs: sampler and learner", 48, 0, 30, 4, 18)],
        ),
        (
            project({"tensor_parallel": 2}, {"workers": 2}),
            IN_STEP,
            [("2 GPUs: sampler", 48, 0, 0, 4, 48), ("2 GPUs: learner", 0, 0, 30, 4, 66)],
        ),
        (
            project({"replicas": 3}, {}),
            OVERLAPPING,
            [("3 GPUs: sampler", 74, 0, 0, 3, 23), ("1 GPU: learner", 0, 0, 30, 4, 66)],
        ),
        (project({}, {"gpus": [0]}), OVERLAPPING, [("1 GPU: sampler and learner", 49, 25, 5, 3, 18)]),
        (
            project({"servers": ["http://127.0.0.1:1"]}, {"address": "auto", "nodes": 2, "workers": 4}),
            IN_STEP,
            [("1 server: sampler", 48, 0, 0, 4, 48), ("8 GPUs: learner", 0, 0, 30, 4, 66)],
        ),
    ],
    ids=["colocated", "split", "split and asynchronous", "shared and asynchronous", "elsewhere"],
)
def test_every_second_of_a_device_is_counted_once(machine, config, sampling, rows):
    machine(4)
    assert device_times(usage_of(config, sampling)) == [DeviceTime(*row) for row in rows]


def test_gpus_with_one_number_in_two_containers_are_told_apart(machine, monkeypatch):
    config = project({}, {"gpus": [0]})
    machine(2)
    sampler = engine_devices(config)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert (sampler, learner_devices(config)) == (["GPU-0f"], ["GPU-1f"])


async def test_sampling_during_training_is_seen_and_a_resume_adds_to_the_record(tmp_path):
    home, training, sampled = (
        Project(tmp_path, grader=None, data={"train": "train.jsonl"}),
        *(threading.Event() for _ in "ab"),
    )

    class Backend(CountingBackend):
        def train(self, batch):
            training.set()
            sampled.wait()
            return super().train(batch)

    async def agent(me):
        if me.task["n"] == 1:
            await asyncio.to_thread(training.wait)
        await me.play()
        if me.task["n"] == 1:
            sampled.set()

    settings = ["train={tasks_per_step: 1, group_size: 2, shuffle: false, max_staleness: 1}", "runner.concurrency=4"]
    await train(mesh_of(home, *settings, "train.steps=2"), agent, Backend())
    first = Usage.read(RunFolder(home.run))
    (row,) = device_times(first)
    assert row.name == "CPU: sampler and learner"
    assert min(row.sampling, row.both, row.learning, row.publishing, row.idle) > 0
    await train(mesh_of(home, *settings, "train.steps=3"), backend=CountingBackend())
    assert Usage.read(RunFolder(home.run)).seconds["rollouts"] > first.seconds["rollouts"]


def test_run_with_no_record_has_a_report_without_the_section(tmp_path):
    run = shutil.copytree(FIXTURES / "format-1", tmp_path / "run")
    write_report(str(run), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert ('id="time"' in page, 'id="devices"' in page) == (True, False)
