"""The whole mesh, deployed as a user would. After its training, the tests submit rollouts of their own to it."""

import contextlib
import json
import shutil
import subprocess
import sys

import pytest

from rollmesh.telemetry import spans
from rollmesh_runner.launchers.kubernetes.manifests import ATTEMPT_ANNOTATION
from tests.cluster import cluster
from tests.cluster.cluster import AGENTS, EXAMPLE, HERE, ON_KUBE_NODE, ROOT

SETTINGS = [
    "model.name=./model",
    "agent.entry=probes:run",
    "agent.timeout=3000",
    "grader=[{entry: 'checksum:score'}, {entry: 'grader:submitted', weight: 0.1}]",
    "train={steps: 2, tasks_per_step: 1, group_size: 2, learning_rate: 0.001}",
    "data.val={tables: data/tables}",
    "eval.limit=1",
    "inference.max_tokens=8",
    # A runner has this long to come back.
    "mesh.lease_seconds=300",
]
# A model with random weights earns nothing from the example's graders, and there must be something to learn.
CHECKSUM = "import zlib\n\ndef score(task, output):\n    return zlib.crc32(ascii(output).encode()) / 2**32\n"
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant: "
SERVICES = {"scheduler": 7100, "gateway": 7101, "postgres": 5432}


def up(namespace, project, *arguments):
    command = [sys.executable, ROOT / "deploy/k8s/up.py", project, *arguments]
    subprocess.run([*command, "--context", cluster.CONTEXT, "--namespace", namespace.name], check=True)


def make_project(folder):
    from tests.support.tiny_models import make_model

    shutil.copytree(EXAMPLE, folder)
    cluster.copy_agent(folder / "agent")
    (folder / "checksum.py").write_text(CHECKSUM)
    make_model(folder / "model", vocab_size=257, max_position_embeddings=8192)
    (folder / "model" / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return folder


@contextlib.contextmanager
def volumes(namespace, folder):
    """Volumes for the mesh's claims, on a node with nothing that provides them."""
    names = {claim: f"{namespace.name}-{claim}" for claim in ("runs", "postgres") if ON_KUBE_NODE}
    for claim, name in names.items():
        (folder / claim).mkdir()
        (folder / claim).chmod(0o777)
        spec = {"capacity": {"storage": "1Ti"}, "accessModes": ["ReadWriteOnce"]}
        spec |= {"hostPath": {"path": str(folder / claim)}, "claimRef": {"namespace": namespace.name, "name": claim}}
        namespace.create("PersistentVolume", name, spec=spec)
    try:
        yield
    finally:
        for name in names.values():
            namespace.kubectl("delete", "persistentvolume", name, "--wait=false")


def learner_has_ended(namespace):
    restarts = namespace.kubectl("get", "pods", "--output=jsonpath={..restartCount}").split()
    assert max(map(int, restarts), default=0) < 3, logs(namespace)
    status = namespace.get("job/learner")["status"]
    assert not status.get("failed"), logs(namespace)
    return status.get("succeeded")


def logs(namespace):
    return namespace.kubectl("logs", "--selector=app.kubernetes.io/part-of=rollmesh", "--prefix", "--ignore-errors")


@contextlib.contextmanager
def trained(folder, project, *arguments):
    """The namespace of a mesh whose learner has finished."""
    options = ["--build", cluster.BUILD, "--publish", cluster.PUBLISH, "--registry", cluster.REGISTRY]
    if base := cluster.services_base():
        options += ["--base", base]
    if ON_KUBE_NODE:
        stand_in = cluster.stand_in_image()
        options += ["--postgres-image", stand_in, f"runner.kubernetes.envoy_image={stand_in}"]
    with cluster.new_namespace() as namespace, volumes(namespace, folder):
        up(namespace, project, *arguments, *options)
        namespace.wait_until(lambda: learner_has_ended(namespace), "the training", timeout=1800)
        yield namespace


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    with trained(folder, make_project(folder / "project"), *SETTINGS) as namespace:
        yield namespace


def in_scheduler(mesh, *command):
    return mesh.kubectl("exec", "deploy/scheduler", "--container=service", "--", *command)


def admin(mesh, *arguments):
    return json.loads(in_scheduler(mesh, "python", "-c", (HERE / "admin.py").read_text(), *arguments))


def held_pod(mesh, attempt_id):
    """The pod of an attempt at the `held` probe, once it has made its first call."""

    def running():
        for pod in mesh.get("pods", AGENTS, "--field-selector=status.phase=Running")["items"]:
            if pod["metadata"]["annotations"][ATTEMPT_ANNOTATION] == attempt_id:
                return pod["metadata"]["name"]
        return None

    name = mesh.wait_until(running, f"the pod of {attempt_id}")
    mesh.kubectl("exec", name, "--container=agent", "--", "sh", "-c", "until [ -e /tmp/waiting ]; do sleep 0.2; done")
    return name


def release(mesh, pod):
    # The agent may end, and take this command with it, before the command has returned.
    with contextlib.suppress(AssertionError):
        mesh.kubectl("exec", pod, "--container=agent", "--", "touch", "/tmp/go")


def test_gateway_and_learner_train_in_one_pod_and_the_run_is_read_after_it_has_ended(tmp_path):
    project = make_project(tmp_path / "project")
    with trained(tmp_path, project, *SETTINGS, "train.steps=1", f"--overlay={HERE / 'one-pod'}") as mesh:
        assert mesh.kubectl("get", "deployments", "--output=name").split() == ["deployment.apps/scheduler"]
        (line,) = map(json.loads, in_scheduler(mesh, "cat", "/runs/main/metrics.jsonl").splitlines())
        assert line["updated"]
        # Streamed weights leave no folder.
        assert in_scheduler(mesh, "find", "/runs/main", "-path", "/runs/main/weights/*") == ""
        first = json.loads(in_scheduler(mesh, "rollmesh", "rollouts", "list", "/runs/main", "--json"))[0]
        shown = json.loads(in_scheduler(mesh, "rollmesh", "rollouts", "show", "/runs/main", first["id"], "--json"))
        assert shown["history"][0]["calls"]


def test_runner_in_the_cluster_grades_harbor_tasks_in_their_pods(tmp_path):
    project = shutil.copytree(ROOT / "examples" / "terminal", tmp_path / "project", ignore=lambda *_: ["runs"])
    settings = {
        "inference": {"engine": "dummy", "dummy": {"replies": ["```bash\ncp archive.txt summary.txt\n```"]}},
        "learner.backend": "dummy",
        "train": {"steps": 1, "tasks_per_step": 1, "group_size": 2},
        "eval.limit": 2,
        "workspace.image": cluster.built("workspace"),
    }
    with trained(tmp_path, project, *(f"{key}={json.dumps(value)}" for key, value in settings.items())) as mesh:
        lines = map(json.loads, in_scheduler(mesh, "cat", "/runs/main/validation.jsonl").splitlines())
        assert {(line["scored"], line["reward"]) for line in lines} == {(2, 0.5)}


def test_example_trains_for_two_updates_with_every_rollout_in_a_pod(mesh):
    metrics = [json.loads(line) for line in in_scheduler(mesh, "cat", "/runs/main/metrics.jsonl").splitlines()]
    assert [(line["step"], line["updated"]) for line in metrics] == [(1, True), (2, True)]
    assert all(line["logprob_gap"] < 1e-3 for line in metrics)
    rollouts = json.loads(in_scheduler(mesh, "rollmesh", "rollouts", "list", "/runs/main", "--json"))
    assert [(one["state"], one["attempts"]) for one in rollouts] == [("SUCCEEDED", 1)] * 6
    made = mesh.get("events", "--field-selector=reason=SuccessfulCreate")["items"]
    assert sum(event["involvedObject"]["name"].startswith("rollout-") for event in made) == 6


def test_deleted_pod_is_retried_and_not_scored(mesh):
    admin(mesh, "submit", "deleted", json.dumps({"probe": "held"}))
    mesh.kubectl("delete", "pod", held_pod(mesh, "deleted-0.1"), "--wait=false")
    release(mesh, held_pod(mesh, "deleted-0.2"))
    first, second = admin(mesh, "ended", "deleted")["history"]
    assert (first["fault"], first["cause"], first["reward"]) == ("infrastructure", "pod_deleted", None)
    assert second["fault"] is None
    assert second["reward"] is not None


def test_restarted_runner_goes_on_with_the_same_pod(mesh):
    admin(mesh, "submit", "adopted", json.dumps({"probe": "held"}))
    pod = held_pod(mesh, "adopted-0.1")
    mesh.kubectl("delete", "pod", "runner-0")
    release(mesh, pod)
    (attempt,) = admin(mesh, "ended", "adopted")["history"]
    assert (attempt["fault"], attempt["output"]) == (None, pod)
    assert [call["delivered"] for call in attempt["calls"]] == [True, True]


def test_agent_cannot_cheat_or_touch_another_rollout(mesh):
    admin(mesh, "submit", "victim", json.dumps({"probe": "held"}))
    pod = held_pod(mesh, "victim-0.1")
    # The cheat is even handed the other's credential, backwards so that its search does not find it.
    settings = mesh.kubectl(
        "exec", pod, "--container=rollmesh-sidecar", "--", "cat", "/run/rollmesh/secrets/settings.json"
    )
    credential = json.loads(settings)["agent_credential"]
    task = {
        "probe": "cheat",
        "question": "visible-1",
        "reward_model": {"ground_truth": "hidden-2"},
        "services": {name: [mesh.get(f"service/{name}")["spec"]["clusterIP"], port] for name, port in SERVICES.items()},
        "rpcs": ["SchedulerService/ListRollouts", "GatewayService/ListCalls", "RelayService/Flush"],
        "call_span_name": spans.CALL_SPAN_NAME,
        "other": credential[::-1],
        "other_traceparent": "00-{2}-{3}-01".format(*credential.split("_")),
    }
    admin(mesh, "submit", "cheat", json.dumps(task))
    (cheat,) = admin(mesh, "ended", "cheat")["history"]
    release(mesh, pod)
    (victim,) = admin(mesh, "ended", "victim")["history"]

    assert cheat["output"] == {
        "finds_question": ["/rollmesh/files/task.json"],
        "finds_answer": [],
        "finds_credential": [],
        "reaches": [],
        "admin_rpcs": [404, 404, 404],
        "span": 200,
        "reward": 403,
        "event_as_other": 200,
        "call_as_other": 200,
    }
    assert [span["trusted"] for span in cheat["spans"] if span["span_id"] == "f" * 16] == [False]
    assert (len(cheat["calls"]), [event["event_type"] for event in cheat["events"]]) == (1, ["note"])
    assert (len(victim["calls"]), victim["events"]) == (2, [])


def test_no_job_or_secret_is_left(mesh):
    assert mesh.wait_until(lambda: not mesh.leftovers(), "Jobs, pods and Secrets to go")


def test_a100x4_overlay_passes_a_server_side_dry_run(capfd):
    with cluster.new_namespace("restricted") as namespace:
        hosts = "runner.kubernetes.allowed_hosts=[example.com]"
        up(namespace, EXAMPLE / "a100x4.yaml", hosts, "--overlay=a100x4", "--dry-run")
    printed = capfd.readouterr()
    assert "job.batch/learner created (server dry run)" in printed.out
    assert "from-agents-to-outside" in printed.out
    assert "Warning" not in printed.err
