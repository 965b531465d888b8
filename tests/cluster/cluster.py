"""The cluster that scripts/test-cluster has chosen: its namespaces, and the images that it is given."""

import contextlib
import functools
import json
import os
import secrets
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from deploy.k8s.images import ROOT, Images

HERE = Path(__file__).parent
EXAMPLE = ROOT / "examples" / "llm_in_sandbox"
CONTEXT = os.environ.get("ROLLMESH_TEST_CONTEXT")
ON_KUBE_NODE = "KUBE_NODE" in os.environ
BUILD, PUBLISH, REGISTRY = (os.environ.get(f"ROLLMESH_TEST_{name}", "") for name in ("BUILD", "PUBLISH", "REGISTRY"))
IMAGES = Images(shlex.split(BUILD), shlex.split(PUBLISH), REGISTRY)
AGENTS = "--selector=app.kubernetes.io/component=agent"


class Namespace:
    def __init__(self, name):
        self.name = name

    def kubectl(self, *arguments, text=None):
        command = ["kubectl", "--context", CONTEXT, "--namespace", self.name, *arguments]
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        assert done.returncode == 0, f"{shlex.join(command)}: {done.stdout}{done.stderr}"
        return done.stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def create(self, kind, name, labels=None, **fields):
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "labels": labels or {}}, **fields}
        self.kubectl("create", "--filename=-", text=json.dumps(manifest))

    def leftovers(self):
        return self.kubectl("get", "jobs,pods,secrets", AGENTS, "--output=name").split()

    def wait_until(self, condition, what, timeout=900):
        """The condition's first true value. Each look starts a program, so looks are few."""
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            assert time.monotonic() < deadline, f"gave up waiting for {what}\n{self.kubectl('get', 'pods,events')}"
            time.sleep(2)
        return value


@contextlib.contextmanager
def new_namespace(level="privileged"):
    """A namespace under a Pod Security level."""
    namespace = Namespace(f"rollmesh-test-{secrets.token_hex(3)}")
    namespace.create("Namespace", namespace.name, {"pod-security.kubernetes.io/enforce": level})
    try:
        namespace.wait_until(lambda: namespace.get("serviceaccounts")["items"], "the default service account")
        yield namespace
    finally:
        namespace.kubectl("delete", "namespace", namespace.name, "--wait=false")


def copy_agent(into):
    """The example's agent, with the probes beside it."""
    shutil.copytree(EXAMPLE / "agent", into, dirs_exist_ok=True)
    shutil.copy(HERE / "probes.py", into)


@functools.cache
def agent_image():
    with tempfile.TemporaryDirectory() as folder:
        copy_agent(folder)
        return IMAGES.agent(Path(folder))


@functools.cache
def stand_in_image():
    image = IMAGES.built("rollmesh-stand-in", HERE / "stand-in.Dockerfile", HERE, ["start-postgres"])
    return IMAGES.published(image)


@functools.cache
def pod_settings():
    """What `runner.kubernetes` needs on this cluster."""
    images = {"sidecar_image": IMAGES.sidecar()} | ({"envoy_image": stand_in_image()} if ON_KUBE_NODE else {})
    return {"context": CONTEXT} | images


def services_base():
    """None for the usual base image."""
    wheels = Path(os.environ.get("PIP_FIND_LINKS", HERE))
    if ON_KUBE_NODE and any(wheels.glob("torch-*-cp311-*.whl")):
        return IMAGES.built("rollmesh-python311", HERE / "python311.Dockerfile", HERE, ["python311.Dockerfile"])
    return None


@functools.cache
def built(name):
    return IMAGES.published(IMAGES.built(f"rollmesh-{name}", HERE / f"{name}.Dockerfile", HERE, [f"{name}.Dockerfile"]))
