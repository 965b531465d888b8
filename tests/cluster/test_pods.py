"""The launcher with real pods: what agents are given, how they end, and what they cannot do."""

import asyncio
import hashlib
import json
import random
from dataclasses import replace

import pytest

from rollmesh import limits
from rollmesh.v1.scheduler_pb2 import FAULT_AGENT, FAULT_INFRASTRUCTURE
from rollmesh_runner.launchers.kubernetes.manifests import JOB_LABEL, job_name
from tests.cluster.cluster import agent_image, new_namespace
from tests.cluster.launching import new_job, start_peer

PROBES = {"entry": "probes:run"}
AWKWARD = "a: \"b\"\n---\n- {{ c }} $(HOME) $$ 'd' é"
CLOSED = {
    "user": 1000,
    "capabilities": 0,
    "may_gain_privileges": False,
    "has_token": False,
    "sees_sidecar_files": False,
    "writes_image": False,
    "writes_task": False,
    "becomes_sidecar": False,
    "has_raw_sockets": False,
    "reaches_server": False,
}
TEMPLATE = """
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ job_name }}
spec:
  template:
    spec:
      containers:
        - name: helper
          image: IMAGE
          command: [python, -c, "import signal; signal.signal(signal.SIGTERM, lambda *_: exit()); signal.pause()"]
        - name: agent
          image: IMAGE
          command: [sh, -c]
          args: ['printf "%s|%s" "$QUESTION" "$AGL_OPENAI_BASE_URL"; echo aside >&2; sleep 600 &']
          env:
            - name: QUESTION
              value: {{ input.question | yaml_escape }}
"""


@pytest.fixture(scope="module")
def site():
    with new_namespace() as namespace:
        yield start_peer(namespace)


def output_of(result):
    assert not result.failure.fault, f"{result.failure}{result.log}"
    return json.loads(result.output_json)


def blame(result):
    return result.failure.fault, result.failure.cause


async def test_agent_has_no_privileges_and_no_network(site):
    assert output_of(await site.run(PROBES, {"probe": "privileges", "ip": site.peer_ip})) == CLOSED


async def test_root_agent_changes_its_image_and_still_has_no_network(site):
    found = output_of(await site.run(PROBES, {"probe": "privileges", "ip": site.peer_ip}, allow_root=True))
    assert found == CLOSED | {"user": 0, "writes_image": True, "capabilities": 0b111011}


async def test_restricted_namespace_takes_pods_only_without_the_firewall(site):
    with new_namespace("restricted") as namespace:
        strict, task = replace(site, namespace=namespace), {"probe": "privileges", "ip": site.peer_ip}
        refused, taken = await asyncio.gather(strict.run(PROBES, task), strict.run(PROBES, task, firewall=False))
    assert blame(refused) == (FAULT_INFRASTRUCTURE, "refused")
    assert "runner.kubernetes.firewall=false" in refused.failure.error
    # This namespace has no NetworkPolicy, which also shows that the server can be reached at all.
    assert output_of(taken) == CLOSED | {"reaches_server": True}


async def test_allow_list_opens_one_host_and_port(site):
    task = {"probe": "through_proxy", "host": site.peer_host, "ip": site.peer_ip}
    found = output_of(await site.run(PROBES, task, allowed_hosts=[f"{site.peer_host}:8001"]))
    assert found["plain"][0] == [200, "hello"]
    assert found["plain"][1][0] == 403
    assert found["tunnel"][0] == "hello"
    assert "403" in found["tunnel"][1]
    assert not found["direct"]


async def test_largest_task_arrives_whole_and_a_large_output_comes_back(site):
    text = random.Random(0).randbytes(limits.TASK_BYTES // 2 - 100).hex()
    env = {"LARGE": text[:1_000_000], "SMALL": AWKWARD}
    found = output_of(await site.run(PROBES, {"probe": "digests", "text": text}, env))
    assert found["digests"] == [hashlib.sha256(one.encode()).hexdigest() for one in (text, env["LARGE"])]
    assert found["small"] == AWKWARD
    assert found["echo"] == text[:3_000_000]


async def test_template_runs_with_the_task_as_plain_text_and_ends_with_its_agent(site, tmp_path):
    (tmp_path / "job.yaml").write_text(TEMPLATE.replace("IMAGE", agent_image()))
    result = await site.run({"job_template": tmp_path / "job.yaml"}, {"question": AWKWARD})
    question, url = output_of(result).split("|")
    assert question == AWKWARD
    assert url.endswith("/mode/train/openai/v1")
    assert "aside" in result.log


async def test_agents_own_failures_keep_their_cause_and_log(site):
    small = {"requests": {}, "limits": {"memory": "64Mi"}}
    raised, exited, starved, flooded = await asyncio.gather(
        site.run(PROBES, {"probe": "crash"}),
        site.run({"command": ["sh", "-c", "echo giving up >&2; exit 7"]}),
        site.run({"command": ["python", "-c", "b'x' * (1 << 29)"]}, resources=small),
        site.run({"command": ["python", "-c", f"print('x' * {limits.OUTPUT_BYTES + 100_000})"]}),
    )
    assert blame(raised) == (FAULT_AGENT, "exception")
    assert "KeyError" in raised.failure.error
    assert "about to fail" in raised.log
    assert blame(exited) == (FAULT_AGENT, "exit_status")
    assert exited.failure.error == "the agent exited with status 7: giving up"
    assert blame(starved) == (FAULT_AGENT, "out_of_memory")
    assert blame(flooded) == (FAULT_AGENT, "output_too_large")


async def test_time_limit_starts_with_the_agent_and_keeps_its_log(site):
    job = new_job()

    def has_spoken():
        selector = f"--selector={JOB_LABEL}={job_name(job.claims)}"
        # This fails if the agent's container has not started.
        return site.namespace.kubectl("logs", selector, "--container=agent")

    async def time_limit():
        await asyncio.to_thread(site.namespace.wait_until, has_spoken, "the agent's first line")

    async with site.launcher({"command": ["sh", "-c", "echo thinking; sleep 3600"]}) as launcher:
        result = await launcher.run(job, time_limit)
    assert blame(result) == (FAULT_AGENT, "timeout")
    assert result.log == "thinking\n"


async def test_pods_that_cannot_start_are_the_infrastructures_fault(site):
    with new_namespace() as namespace:
        namespace.create("ResourceQuota", "none", spec={"hard": {"pods": "0"}})
        namespace.wait_until(lambda: namespace.get("resourcequota/none")["status"], "the quota")
        over_quota, too_large, misnamed = await asyncio.gather(
            replace(site, namespace=namespace).run(PROBES, start_timeout=30),
            site.run(PROBES, start_timeout=30, resources={"requests": {"cpu": 10_000}}),
            # The kubelet rejects this name without asking a registry.
            site.run(PROBES, envoy_image="No/Such/Image", firewall=False),
        )
    assert blame(over_quota) == (FAULT_INFRASTRUCTURE, "quota")
    assert blame(too_large) == (FAULT_INFRASTRUCTURE, "no_room")
    assert blame(misnamed) == (FAULT_INFRASTRUCTURE, "image_pull")
    assert "No/Such/Image" in misnamed.failure.error


def test_nothing_is_left(site):
    assert site.namespace.wait_until(lambda: not site.namespace.leftovers(), "Jobs, pods and Secrets to go")
