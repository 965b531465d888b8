"""The a100x4 overlay as kubectl builds it, and its pod's script. No cluster is needed."""

import os
import signal
import subprocess
import sys

import pytest
import yaml

from rollmesh.config import load_config
from rollmesh.gpus.assignment import verl_gpus, vllm_gpus
from rollmesh_cli.checks.gpus import check_gpu_stack
from tests.observability.programs import PATH, ROOT, program
from tests.support.real_shapes import real_config

EXAMPLE = ROOT / "examples/llm_in_sandbox/a100x4.yaml"
# A service with no status of its own runs until it is told to stop.
SERVICE = """#!/bin/sh
eval status='$STATUS_'$1
[ -z "$status" ] || exit $status
trap 'echo $1 saved; exit 0' TERM
echo $1 started
while :; do sleep 0.05; done
"""


@pytest.fixture(scope="module")
def manifests():
    built = subprocess.check_output([program("kubectl"), "kustomize", ROOT / "deploy/k8s/overlays/a100x4"])
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(built)}


@pytest.fixture
def container(manifests):
    (only,) = manifests["Job", "learner"]["spec"]["template"]["spec"]["containers"]
    return only


def test_example_fits_the_gpus_of_the_one_container_that_has_them(manifests, container, machine, tmp_path):
    assert ("Deployment", "gateway") not in manifests
    machine(container["resources"]["limits"]["nvidia.com/gpu"], vllm="0.24.0", verl="0.9.1")
    real_config(load_config(EXAMPLE).model.name).save_pretrained(tmp_path / "model")
    config = load_config(EXAMPLE, [*container["args"][2:], f"model.name={tmp_path}/model"])
    check_gpu_stack(config, training=True, warn=pytest.fail)
    assert config.colocated
    assert vllm_gpus(config) == verl_gpus(config) == ["0", "1", "2", "3"]


def test_services_of_the_gateway_and_the_learner_both_find_the_pod(manifests, container):
    labels = manifests["Job", "learner"]["spec"]["template"]["metadata"]["labels"]
    labels = labels | {"batch.kubernetes.io/job-name": "learner"}
    for service in (manifests["Service", name]["spec"] for name in ("gateway", "learner")):
        assert service["selector"].items() <= labels.items()
        assert service["ports"][0]["port"] in [port["containerPort"] for port in container["ports"]]
    # The policies let agents reach the port of this name.
    assert [port["containerPort"] for port in container["ports"] if port["name"] == "grpc"] == [7101]


def test_setting_that_the_overlay_cannot_take_is_refused_before_anything_is_built(manifests):
    command = [sys.executable, ROOT / "deploy/k8s/up.py", EXAMPLE, "train.max_staleness=1", "--overlay=a100x4"]
    done = subprocess.run([*command, "--dry-run"], env={**os.environ, "PATH": PATH}, capture_output=True, text=True)
    assert done.returncode == 2
    assert "colocate needs train.max_staleness: 0" in done.stderr


@pytest.fixture
def start(container, tmp_path):
    started = []

    def start(check=0, **statuses):
        for name, script in {"rollmesh": SERVICE, "python": f"#!/bin/sh\nexit {check}"}.items():
            (tmp_path / name).write_text(script)
            (tmp_path / name).chmod(0o755)
        env = {"PATH": f"{tmp_path}:{PATH}"} | {f"STATUS_{name}": str(value) for name, value in statuses.items()}
        command = [*container["command"], *container["args"]]
        started.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True, start_new_session=True))
        return started[-1]

    yield start
    for process in started:
        subprocess.run(["sh", "-c", f"kill -KILL -{process.pid}"], capture_output=True)
        process.communicate()


@pytest.mark.parametrize(
    ("endings", "status"),
    [({"learner": 0}, 0), ({"learner": 3}, 3), ({"gateway": 2}, 2), ({"gateway": 0}, 1), ({"check": 2}, 2)],
)
def test_pod_succeeds_only_when_its_learner_does(start, endings, status):
    assert start(**endings).wait() == status


def test_evicted_pod_lets_the_learner_save_and_is_no_success(start):
    pod = start()
    assert {pod.stdout.readline(), pod.stdout.readline()} == {"gateway started\n", "learner started\n"}
    pod.send_signal(signal.SIGTERM)
    assert pod.wait() == 143
    assert pod.stdout.readline() == "learner saved\n"
