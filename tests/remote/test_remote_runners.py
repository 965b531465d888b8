"""A trainer and two runners, each on a network of its own making, over TLS."""

import contextlib
import json
import signal
import subprocess
from collections import Counter

import pytest
import trustme

from rollmesh import Client
from tests.remote.network import machines, obstacle
from tests.support.project import ROLLMESH, Project, wait_until

pytestmark = [pytest.mark.skipif(bool(obstacle()), reason=str(obstacle())), pytest.mark.timeout(1800)]

HOSTS = ("192.0.2.1", "192.0.2.2", "192.0.2.3")
SCHEDULER = f"{HOSTS[0]}:7400"
STEPS, TASKS, GROUP = 3, 2, 4
AGENT = """
import importlib.util, os, time
import only_on_runners
from sdk import chat

def run(task):
    assert not importlib.util.find_spec("torch")
    reply = chat(task["question"])
    while os.path.exists("hold"):
        time.sleep(0.05)
    return reply + chat(reply)
"""


def run(project, *command, **options):
    done = subprocess.run(command, env=project.env, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr + project.logs()
    return done.stdout


@contextlib.contextmanager
def started(project, *command):
    with (project.folder / "printed.txt").open("w") as output:
        process = subprocess.Popen(command, env=project.env, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def test_training_loses_nothing_when_one_of_two_remote_runners_is_killed(tmp_path, base_install):
    authority = trustme.CA()
    certificate = authority.issue_cert(HOSTS[0])
    mesh = {"scheduler": SCHEDULER, "listen": "0.0.0.0", "lease_seconds": 10}
    trainer = Project(
        tmp_path / "trainer",
        AGENT,
        train={"steps": STEPS, "tasks_per_step": TASKS, "group_size": GROUP},
        data={"train": "train.jsonl", "hidden": ["answer"]},
        runner={"kind": "remote"},
        mesh=mesh | {"tls": {"ca": "ca.pem", "certificate": "certificate.pem", "key": "key.pem"}},
    )
    authority.cert_pem.write_to_path(trainer.folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(trainer.folder / "certificate.pem")
    certificate.private_key_pem.write_to_path(trainer.folder / "key.pem")
    runners = {name: Project(tmp_path / name, AGENT) for name in ("killed", "kept")}

    with machines(*HOSTS) as (there, *elsewhere), contextlib.ExitStack() as stack:
        training = stack.enter_context(started(trainer, *there, ROLLMESH, "train", trainer.folder))
        wait_until((trainer.run / "endpoints.json").exists)
        serving = {}
        for (name, project), here in zip(runners.items(), elsewhere, strict=True):
            for file in ("only_on_runners.py", "hold"):
                project.write(file, "")
            token = run(trainer, *there, ROLLMESH, "runner-tokens", "issue", trainer.run, name)
            login = [*here, base_install, "login", SCHEDULER]
            plain = subprocess.run(login, env=project.env, input=token, capture_output=True, text=True)
            assert "If it uses TLS" in plain.stderr
            assert "over TLS" in run(project, *login, "--ca", trainer.folder / "ca.pem", input=token)
            options = [
                "--scheduler",
                SCHEDULER,
                "--name",
                "box",
                "--concurrency",
                "2",
                "--log",
                tmp_path / f"{name}-log",
            ]
            serving[name] = stack.enter_context(
                started(project, *here, base_install, "serve", project.folder, *options)
            )

        def both_are_busy():
            for name, process in serving.items():
                assert process.poll() is None, runners[name].printed
            status = json.loads(run(trainer, *there, ROLLMESH, "status", trainer.run, "--json"))
            return status["rollouts"]["running"] == 4 and status["runners"] == ["kept/box", "killed/box"]

        wait_until(both_are_busy, timeout=600)
        serving["killed"].kill()
        wait_until(lambda: not runners["killed"].processes(), "the killed runner's agents to end")
        (runners["kept"].folder / "hold").unlink()
        assert training.wait() == 0, trainer.printed + trainer.logs()
        serving["kept"].send_signal(signal.SIGTERM)
        assert serving["kept"].wait() == 0, runners["kept"].printed

    total = STEPS * TASKS * GROUP
    assert [trainer.summary()["rollouts"][key] for key in ("succeeded", "failed", "retried")] == [total, 0, 2]
    assert json.loads((tmp_path / "kept-log" / "summary.json").read_text())["episodes"] == total
    with Client(trainer.run) as client:
        rollouts = [client.rollout(rollout.id) for rollout in client.rollouts()]
        calls = Counter(record.rollout_id for record in client.tokens())
    assert Counter(rollout.step for rollout in rollouts) == dict.fromkeys(range(1, STEPS + 1), TASKS * GROUP)
    assert calls == {rollout.id: 2 for rollout in rollouts}
    assert all(rollout.reward is not None for rollout in rollouts)
    lost = [attempt for rollout in rollouts for attempt in rollout.history[:-1]]
    assert [(attempt.runner, attempt.cause) for attempt in lost] == [("killed/box", "lease_expired")] * 2
