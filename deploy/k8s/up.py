"""Takes a project to a running training on Kubernetes: builds its images, makes its secrets, and applies an overlay.

Run it again to go on from the last checkpoint, with new code or settings.
"""

import argparse
import asyncio
import json
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from images import Images

from rollmesh.config import Config, load_config
from rollmesh.config.loading import FILE_NAME
from rollmesh.datasets import open_splits
from rollmesh.errors import RollmeshError, UsageError
from rollmesh_runner.preflight import check_agent, check_plans

HERE = Path(__file__).resolve().parent
_ARGS = "/spec/template/spec/containers/0/args"


@dataclass(frozen=True)
class Kubectl:
    namespace: str
    context: str | None

    @property
    def command(self) -> list[str]:
        return ["kubectl", *(["--context", self.context] if self.context else []), "--namespace", self.namespace]

    def __call__(self, *arguments: str, text: str | None = None) -> str:
        return subprocess.run(
            [*self.command, *arguments], input=text, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    def create_once(self, kind: str, name: str, labels: dict[str, str], **fields: Any) -> None:
        if not self("get", kind, name, "--ignore-not-found", "--output=name"):
            manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "labels": labels}, **fields}
            self("create", "--filename=-", text=json.dumps(manifest))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("project", type=Path, help="a rollmesh.yaml, or its folder")
    add("settings", nargs="*", metavar="KEY=VALUE")
    add("--overlay", default="cpu", help="cpu (the default), a100x4, or the folder of your own")
    add("--gpu", action="store_true", help="build the image with vLLM and verl, as a100x4 does")
    add("--namespace", default="rollmesh", help="made if it is not there (default: rollmesh)")
    add("--context", help="the kubeconfig's context")
    add("--registry", default="", help="what the images' names start with, such as registry.example.com/team")
    add("--build", default="docker build", help="the command that builds an image (default: docker build)")
    add(
        "--publish", default="docker push", help="the command that gives an image to the cluster (default: docker push)"
    )
    add("--base", help="the services' base image, in place of python:3.12-slim")
    add("--postgres-image", help="in place of postgres:17")
    add("--dry-run", action="store_true", help="have the API server check the manifests; build and change nothing")
    arguments = parser.parse_intermixed_args()
    if arguments.publish == "docker push" and not (arguments.registry or arguments.dry_run):
        parser.error("give --registry, or a --publish such as 'kind load docker-image' or 'minikube image load'")
    return arguments


def kustomized(folder: Path) -> str:
    return subprocess.run(["kubectl", "kustomize", folder], stdout=subprocess.PIPE, text=True, check=True).stdout


def workloads(overlay: Path) -> dict[str, list[str]]:
    """The services that the overlay gives a pod of their own, each with the settings that it passes."""
    found = {}
    for manifest in yaml.safe_load_all(kustomized(overlay)):
        if service := manifest["metadata"].get("labels", {}).get("rollmesh.io/service"):
            found[service] = manifest["spec"]["template"]["spec"]["containers"][0]["args"][2:]
    return found


def checked_config(file: Path, settings: Sequence[str], builds_agent: bool) -> Config:
    """Find here what the services would find only after the images are built."""
    config = load_config(file, [*(["agent.image=built"] if builds_agent else []), *settings])
    sources = config.data.sources().values()
    paths = [config.project, *(path for source in sources for path in (*source.path, source.harbor) if path)]
    if outside := next((path for path in paths if not path.is_relative_to(file.parent)), None):
        raise UsageError(f"{outside} is outside {file.parent}, the folder that goes into the project's image")
    if not config.data.train:
        raise UsageError("data.train: training needs this key")
    in_pods = config.model_copy(update={"runner": config.runner.model_copy(update={"kind": "kubernetes"})})
    for warning in check_plans(in_pods, splits := open_splits(config, train=True)):
        print(warning, file=sys.stderr)
    asyncio.run(check_agent(in_pods, splits["train"][0]))
    return config


def manifests(overlay: Path, file: Path, config: Config, settings: Sequence[str], images: dict[str, str]) -> str:
    """The overlay, with this project's images and settings."""
    changes = [{"op": "replace", "path": f"{_ARGS}/1", "value": f"/project/{file.name}"}]
    changes += [{"op": "add", "path": f"{_ARGS}/-", "value": setting.replace("$", "$$")} for setting in settings]
    pods = config.runner.kubernetes
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        outside = [HERE / "components" / "outside"] if pods.allowed_hosts and pods.firewall else []
        kustomization = {
            "resources": [os.path.relpath(overlay, folder)],
            "components": [os.path.relpath(component, folder) for component in outside],
            "images": [_replacement(name, image) for name, image in images.items()],
            "patches": [{"target": {"labelSelector": "rollmesh.io/service"}, "patch": json.dumps(changes)}],
        }
        (folder / "kustomization.yaml").write_text(json.dumps(kustomization))
        return kustomized(folder)


def _replacement(name: str, image: str) -> dict[str, str]:
    repository, _, tag = image.rpartition(":")
    if "@" in image or "/" in tag or not repository:
        raise UsageError(f"{image}: name the image as NAME:TAG")
    return {"name": name, "newName": repository, "newTag": tag}


def security_level(config: Config) -> str:
    """The strictest Pod Security level under which the agents' pods can run."""
    pods = config.runner.kubernetes
    return "privileged" if pods.firewall else "baseline" if pods.allow_root or config.has_workspace else "restricted"


def how_to_follow(kubectl: Kubectl, config: Config) -> str:
    wait = [*kubectl.command, "rollout", "status", "deploy/scheduler"]
    follow = [*kubectl.command, "exec", "deploy/scheduler", "--", "rollmesh", "status", str(config.run.dir)]
    return f"\nWait for the scheduler, then follow the run:\n  {shlex.join(wait)}\n  {shlex.join(follow)}"


def main(arguments: argparse.Namespace) -> None:
    file = Path(os.path.abspath(arguments.project / FILE_NAME if arguments.project.is_dir() else arguments.project))
    overlay = (HERE / "overlays" / arguments.overlay).resolve()
    overlay = overlay if overlay.is_dir() else Path(arguments.overlay).resolve()
    if not overlay.is_dir():
        raise UsageError(f"--overlay: {arguments.overlay} is not cpu, a100x4 or a folder")
    agent = file.parent / "agent"
    builds_agent = (agent / "Dockerfile").exists() and not load_config(file, arguments.settings).agent.image
    pods = workloads(overlay)
    config = checked_config(file, [*pods.get("learner", []), *arguments.settings], builds_agent)
    kubectl = Kubectl(arguments.namespace, arguments.context)
    replaced = {"postgres": arguments.postgres_image} if arguments.postgres_image else {}
    if arguments.dry_run:
        text = manifests(overlay, file, config, arguments.settings, replaced)
        print(kubectl("apply", "--dry-run=server", "--filename=-", text=text), end="")
        return

    kubectl.create_once("Namespace", kubectl.namespace, {"pod-security.kubernetes.io/enforce": security_level(config)})
    images = Images(shlex.split(arguments.build), shlex.split(arguments.publish), arguments.registry)
    built = [f"agent.image={images.agent(agent)}"] if builds_agent else []
    if "sidecar_image" not in config.runner.kubernetes.model_fields_set:
        built.append(f"runner.kubernetes.sidecar_image={images.sidecar()}")
    services = images.services(arguments.gpu or arguments.overlay == "a100x4", arguments.base)
    replaced["rollmesh-project"] = images.project(file.parent, services)
    text = manifests(overlay, file, config, [*built, *arguments.settings], replaced)

    values = {"secret": secrets.token_hex(32), "postgres-password": secrets.token_hex(16)}
    kubectl.create_once("Secret", "rollmesh", {"app.kubernetes.io/part-of": "rollmesh"}, stringData=values)
    # A Job cannot be changed. Its learner saves a checkpoint as it goes, and the next one starts from there.
    kubectl("delete", "job", "learner", "--ignore-not-found", "--cascade=foreground")
    if "gateway" not in pods:  # An earlier overlay's gateway would keep its GPUs.
        kubectl("delete", "deployment", "gateway", "--ignore-not-found", "--cascade=foreground")
    print(kubectl("apply", "--filename=-", text=text), end="")
    print(how_to_follow(kubectl, config))


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (RollmeshError, OSError, subprocess.CalledProcessError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status if isinstance(error, RollmeshError) else 1)
