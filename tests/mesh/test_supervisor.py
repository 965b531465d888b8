"""Signals, dead services and steering, on a run that would otherwise go on for long."""

import contextlib
import json
import os
import shutil
import signal

import grpc
import pytest
import trustme
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from rollmesh import Client, UsageError
from tests.support.paths import FIXTURES
from tests.support.ports import free_ports
from tests.support.project import Project, wait_until

pytestmark = pytest.mark.slow


HANGS_FROM_TASK_FOUR = """
import subprocess, time
from sdk import chat

def run(task):
    if task["n"] >= 4:
        subprocess.Popen(["sleep", "601"], start_new_session=True)
        time.sleep(600)
    return chat(task["question"])
"""


@pytest.fixture
def project(tmp_path):
    train = {"steps": 100_000, "tasks_per_step": 2, "group_size": 2, "shuffle": False}
    return Project(tmp_path, HANGS_FROM_TASK_FOUR, train=train, runner={"sandbox": "none"})


def sleepers(project):
    found = []
    for process in project.processes():
        with contextlib.suppress(Exception):
            found += [process] if process.cmdline() == ["sleep", "601"] else []
    return found


@contextlib.contextmanager
def stuck_in_step_three(project, *arguments):
    with project.training(*arguments) as process:
        wait_until(lambda: len(sleepers(project)) == 4 or process.poll() is not None, "the agents to hang")
        assert process.poll() is None, project.printed + project.logs()
        yield process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_and_leaves_no_process(project, number):
    with stuck_in_step_three(project) as process:
        os.killpg(process.pid, number)
        assert process.wait() == 128 + number
    assert not project.processes()
    assert (project.summary()["steps"], project.summary()["complete"]) == (2, False)
    assert (project.run / "checkpoints/step-2").is_dir()
    assert "--resume" in project.printed


def test_ctrl_c_many_times_leaves_no_process_and_no_traceback(project):
    with stuck_in_step_three(project) as process:

        def gone():
            process.send_signal(signal.SIGINT)
            return process.poll() is not None

        wait_until(gone)
    assert not project.processes()
    assert "Traceback" not in project.printed


def test_killing_the_supervisor_leaves_no_process_and_a_folder_that_opens(project):
    with stuck_in_step_three(project) as process:
        assert "another trainer" in project.train("--resume", status=2).stderr
        assert "another trainer" in project.train("--overwrite", status=2).stderr
        process.kill()
    wait_until(lambda: not project.processes(), "every process to end")
    status = project.json("status", project.run)
    assert (status["live"], status["phase"], status["step"]) == (False, "stopped", 2)


def test_dead_service_is_named_and_restarted_up_to_a_limit(project):
    with stuck_in_step_three(project, "mesh.max_restarts=1") as process:
        first = project.service("gateway")
        first.kill()
        wait_until(lambda: project.service("gateway") not in (None, first), "a new gateway")
        project.service("gateway").kill()
        assert process.wait() == 3
    assert project.printed.count("the gateway was killed by SIGKILL") == 2
    assert "Giving up after 1 restarts" in project.printed
    assert not project.processes()


def test_admin_steers_a_live_run(project):
    with stuck_in_step_three(project) as process, Client(project.run) as client:
        endpoints = json.loads((project.run / "endpoints.json").read_text())
        for name, address in endpoints.items():
            service = f"rollmesh.v1.{name.title()}Service"
            with grpc.insecure_channel(address) as channel:
                assert service in ProtoReflectionDescriptorDatabase(channel).get_services()
                reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
                assert reply.status == reply.SERVING

        assert project.json("run", "pause", endpoints["scheduler"]) == {"action": "pause"}
        first, *others = project.json("rollouts", "list", project.run, "--state", "running")
        project.rollmesh("rollouts", "cancel", project.run, first["id"])
        wait_until(lambda: len(sleepers(project)) == 3, "the cancelled agent to end")
        project.rollmesh("rollouts", "retry", project.run, first["id"])
        wait_until(lambda: len(sleepers(project)) == 4, "the second attempt")
        for rollout in (first, *others):
            client.cancel(rollout["id"])
        wait_until(lambda: client.status().phase == "paused")
        with pytest.raises(UsageError, match="step 3 has consumed"):
            client.retry(first["id"])
        client.checkpoint()
        wait_until((project.run / "checkpoints/step-3").is_dir)
        assert (client.status().step, client.status().rollouts["running"]) == (3, 0)
        client.continue_()
        wait_until(lambda: client.status().rollouts["running"] == 4)
        client.stop()
        assert process.wait() == 0
    assert (project.metrics()[2]["reward"], project.summary()["rollouts"]["cancelled"]) == (None, 4)


def test_run_over_tls_on_postgres_takes_no_plain_connection_and_saves_no_secret(project, postgres_server):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(project.folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(project.folder / "mesh.pem")
    certificate.private_key_pem.write_to_path(project.folder / "mesh.key")
    settings = ["mesh.tls={ca: ca.pem, certificate: mesh.pem, key: mesh.key}", f"mesh.database={postgres_server.url}"]
    with stuck_in_step_three(project, *settings) as process:
        address = json.loads((project.run / "endpoints.json").read_text())["scheduler"]
        with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError):
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        secret = project.service("gateway").environ()["ROLLMESH_SECRET"]
        project.rollmesh("run", "stop", project.run)
        assert process.wait() == 0
    assert len(project.json("rollouts", "list", project.run, "--state", "succeeded", "--split", "train")) == 8
    assert not (project.run / "ledger.db").exists()
    saved = project.printed + project.logs() + (project.run / "config.yaml").read_text()
    assert not [word for word in (secret, "rm_admin", "rm_agent", "rm_runner", "PRIVATE KEY") if word in saved]


def test_finished_run_whose_postgres_is_gone_is_an_error_and_not_a_wait(project):
    shutil.copytree(FIXTURES / "format-1", project.run)
    config = yaml.safe_load((project.run / "config.yaml").read_text())
    url = f"postgresql://rollmesh@127.0.0.1:{free_ports(1)[0]}/rollmesh"
    (project.run / "config.yaml").write_text(yaml.safe_dump(config | {"mesh": {"database": url}}))
    assert f"rollouts are in PostgreSQL, at {url}" in project.rollmesh("status", project.run, status=2).stderr


def test_service_refuses_to_listen_without_credentials(project):
    arguments = ["scheduler", project.folder, "mesh.listen=0.0.0.0", "mesh.scheduler=127.0.0.1:1"]
    assert "ROLLMESH_SECRET" in project.rollmesh(*arguments, status=2, env={"ROLLMESH_SECRET": ""}).stderr


DIES_BEFORE_ENDING_ITS_FIRST_REPLY = """
import asyncio, os, pathlib, sys

died = pathlib.Path(__file__).with_name("died")
if "gateway" in sys.orig_argv and not died.exists():
    from rollmesh_gateway.http.response_writer import ResponseWriter

    async def finish(self, last, status=200, send=ResponseWriter.finish):
        await send(self, last, status)
        while not died.with_name("read").exists():
            await asyncio.sleep(0.01)
        died.touch()
        os.kill(os.getpid(), 9)

    ResponseWriter.finish = finish
"""
READS_TO_THE_END = """
import json, os, pathlib, urllib.request

def run(task):
    body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": "hello"}]}).encode()
    headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    reply = urllib.request.urlopen(urllib.request.Request(url, body, headers))
    first = reply.read(1)
    pathlib.Path("read").touch()
    return (first + reply.read()).decode()
"""


def test_reply_that_breaks_off_after_its_last_byte_is_the_meshs_failure(tmp_path):
    project = Project(tmp_path, READS_TO_THE_END, runner={"sandbox": "none"})
    project.write("sitecustomize.py", DIES_BEFORE_ENDING_ITS_FIRST_REPLY)
    done = project.rollmesh("eval", tmp_path, "--limit=1", "--json", env={"PYTHONPATH": str(tmp_path)})
    result = json.loads(done.stdout)
    with Client(result["run"]) as client:
        [rollout] = client.rollouts()
        first = client.rollout(rollout.id).history[0]
    assert (rollout.state, first.cause) == ("SUCCEEDED", "mesh_error")
    assert "IncompleteRead" in first.log
