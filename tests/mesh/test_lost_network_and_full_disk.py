import contextlib
import time

import psutil
import pytest

from rollmesh import Client
from tests.support import isolation
from tests.support.chaos import gateway_port
from tests.support.project import Project, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def namespaces():
    if obstacle := isolation.obstacle():
        pytest.skip(obstacle)


def lose_envoys_connection(folder):
    """Only that one, as when a firewall forgets it, so the runner's own connection to the gateway is sound."""
    inference = {"engine": "dummy", "dummy": {"replies": ["x" * 19], "seconds_per_token": 0.1}}
    shape = {"steps": 1, "tasks_per_step": 1, "group_size": 2}
    project = Project(folder, inference=inference, train=shape, data={"train": "train.jsonl"})
    agent = "import ctypes\nfrom sdk import chat\n\ndef run(task):\n    ctypes.CDLL(None).prctl(15, b'calling')\n"
    project.write("agent.py", agent + "    return chat('hello', max_tokens=20)\n")

    def an_agent_calls():
        with contextlib.suppress(psutil.Error):
            return any(process.name() == "calling" for process in project.processes())

    def connection():
        envoy = project.service("envoy")
        found = envoy.net_connections("tcp") if envoy else []
        return next((one for one in found if one.raddr and one.raddr.port == gateway_port(project)), None)

    with project.training("agent.timeout=6") as supervisor:
        wait_until(an_agent_calls, "a call")
        port = wait_until(connection, "Envoy's connection").laddr.port
        with isolation.packets_dropped(port):
            assert supervisor.wait(120) == 0, project.printed + project.logs()
    with Client(project.run) as client:
        return [[attempt.cause for attempt in client.rollout(one.id).history] for one in client.rollouts()]


def test_calls_whose_connection_vanishes_are_run_again(tmp_path):
    causes = isolation.isolated(lose_envoys_connection, tmp_path)
    assert ["mesh_error", None] in causes
    assert all(of_rollout in ([None], ["mesh_error", None]) for of_rollout in causes)


def fill_the_disk_for_a_while(folder):
    agent = "from sdk import chat, post\n\ndef run(task):\n    post('note', 1)\n    return chat(task['question'])\n"
    project = Project(folder, agent, run={"dir": "runs/test", "checkpoint_every": 1})
    with isolation.mount_small_disk(project.run.parent), project.training("train.steps=40", "agent.timeout=4") as run:
        wait_until(project.metrics, "a step")
        with isolation.disk_full(project.run.parent):
            wait_until(lambda: "is full" in project.printed, "the disk to be named")
            time.sleep(6)
        assert run.wait(180) == 0, project.printed + project.logs()
        return project.printed, project.summary(), project.metrics()


def test_run_names_a_full_disk_and_goes_on_once_there_is_room(tmp_path):
    printed, summary, metrics = isolation.isolated(fill_the_disk_for_a_while, tmp_path)
    assert f"the disk at {tmp_path / 'runs'}, which holds" in printed
    assert "Starting it again" not in printed
    assert (summary["complete"], summary["rollouts"]["failed"]) == (True, 0)
    assert [(line["step"], line["scored"]) for line in metrics] == [(step, 4) for step in range(1, 41)]
