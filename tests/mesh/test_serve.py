"""`rollmesh serve`, with the commands for tokens and logins, against a real trainer on loopback."""

import contextlib
import json
import signal
import subprocess

import pytest

from rollmesh import Client
from rollmesh.config import load_config
from rollmesh.errors import UsageError
from rollmesh.rpc.addresses import check_listening, chosen_addresses
from rollmesh.run.folder import RunFolder
from tests.support.ports import free_ports
from tests.support.project import AGENT, ROLLMESH, Project, wait_until

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def serving(project, *arguments):
    """The process, and a way to wait until it has said something so many times."""
    file = project.folder / "served.txt"
    with file.open("w") as output:
        command = [ROLLMESH, "serve", project.folder, *map(str, arguments)]
        process = subprocess.Popen(command, env=project.env, stdout=output, stderr=output)

    def says(text, times=1):
        wait_until(lambda: process.poll() is not None or file.read_text().count(text) >= times, repr(text))
        assert file.read_text().count(text) >= times, file.read_text()

    try:
        yield process, says
    finally:
        process.kill()
        process.wait()


def test_runner_logs_in_outlasts_a_resume_and_a_schedulers_death_and_stops_when_revoked(tmp_path):
    trainer = Project(tmp_path / "trainer", runner={"kind": "remote"})
    runner = Project(tmp_path / "runner", agent={"entry": "agent:run"})
    for absent in (trainer.folder / "agent.py", runner.folder / "train.jsonl", runner.folder / "val.jsonl"):
        absent.unlink()
    log = runner.folder / "log"
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(trainer.training("train.steps=1"))
        wait_until((trainer.run / "endpoints.json").exists)
        address = json.loads((trainer.run / "endpoints.json").read_text())["scheduler"]
        token = trainer.rollmesh("runner-tokens", "issue", trainer.run, "lab").stdout.strip()
        assert trainer.service("runner") is None

        assert "wrong token" in runner.rollmesh("login", address, "--token", f"{token}0", status=2).stderr
        assert not (runner.folder / ".config" / "rollmesh" / "logins").exists()
        runner.rollmesh("login", address, env={"ROLLMESH_TOKEN": token})
        [stored] = (runner.folder / ".config" / "rollmesh" / "logins").iterdir()
        assert stored.stat().st_mode & 0o777 == 0o600
        assert runner.json("whoami") == {"scheduler": address, "role": "runner", "name": "lab", "tls": False}
        refusal = runner.rollmesh("serve", runner.folder, "data.hidden=[]", "--scheduler", address, status=2).stderr
        assert 'data.hidden is [] here, and ["answer"] there' in refusal

        process, says = stack.enter_context(serving(runner, "--scheduler", address, "--name", "one", "--log", log))
        assert first.wait() == 0, trainer.printed
        says("is gone. Waiting for it")
        stack.enter_context(trainer.training("train.steps=100000", "--resume"))
        says("Joined", times=2)
        wait_until(lambda: len(trainer.metrics()) >= 2)
        trainer.service("scheduler").kill()
        steps = len(trainer.metrics())
        wait_until(lambda: len(trainer.metrics()) >= steps + 2)
        with Client(trainer.run) as client:
            assert client.status().runners == ["lab/one"]

        trainer.rollmesh("runner-tokens", "revoke", trainer.run, "lab")
        assert process.wait() == 2
        says("the token 'lab' has been revoked")
        [listed] = trainer.json("runner-tokens", "list", trainer.run)
        assert (listed["name"], bool(listed["revoke_time"]), listed["runners"]) == ("lab", True, ["lab/one"])
    assert not any(step["failed"] for step in trainer.metrics())
    assert not any(token.encode() in file.read_bytes() for file in trainer.run.rglob("*") if file.is_file())

    summary, episodes = json.loads((log / "summary.json").read_text()), list(log.glob("*.jsonl"))
    stories = [[json.loads(line) for line in file.read_text().splitlines()] for file in episodes]
    assert {tuple(line["type"] for line in story) for story in stories} == {("rollout", "call")}
    assert (summary["episodes"], summary["success_rate"]) == (len(episodes), 1)
    assert summary["reward"] == pytest.approx(sum(story[0]["reward"] for story in stories) / len(stories))
    assert min(summary["seconds"][part] for part in ("model", "agent", "waiting")) > 0
    runner.rollmesh("logout")
    assert not stored.exists()


def test_runner_on_the_trainers_machine_may_start_first_needs_no_login_and_reloads(tmp_path):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    project = Project(tmp_path, "import not_installed", runner={"kind": "remote"}, mesh={"scheduler": address})
    with serving(project, "--reload") as (process, says):
        says("No module named 'not_installed'")
        project.write("agent.py", AGENT)
        says(f"Waiting for the scheduler at {address}: nothing listens there")
        with project.training("train.steps=100000"):
            wait_until(project.metrics)
            project.write("agent.py", f"{AGENT}\n    # changed\ndef run(task):\n    raise KeyError('new code')")
            says("KeyError: 'new code'")
            process.send_signal(signal.SIGINT)
            assert process.wait() == 0
    says("Success rate")
    wait_until(lambda: not project.processes(), "every process to end")


def test_local_runs_the_tasks_with_no_trainer_and_leaves_nothing(tmp_path):
    agent = "def run(task):\n    assert task['n'] != 2\n    return task['n']"
    data = {"train": "train.jsonl", "hidden": ["answer"]}
    project = Project(tmp_path, agent, "def score(task, output):\n    return output", data=data)
    summary = project.json("serve", project.folder, "--local", "--limit", 4)
    assert (summary["episodes"], summary["failed"], summary["success_rate"]) == (4, 1, 0.75)
    assert summary["reward"] == (0 + 1 + 0 + 3) / 4
    assert not (tmp_path / "runs").exists()
    assert not project.processes()


def test_services_share_the_schedulers_host_and_must_listen_where_it_is(tmp_path):
    folder, named = Project(tmp_path).folder, "mesh.scheduler=trainer.test:7000"
    with chosen_addresses(load_config(folder, [named, "mesh.learner=[::1]:7002"]), RunFolder(tmp_path)) as addresses:
        assert (addresses["scheduler"], addresses["learner"]) == ("trainer.test:7000", "[::1]:7002")
        assert addresses["gateway"].startswith("trainer.test:")
    with pytest.raises(UsageError, match=r"need mesh\.listen=0\.0\.0\.0"):
        check_listening(load_config(folder, [named]))
