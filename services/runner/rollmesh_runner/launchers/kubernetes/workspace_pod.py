"""What a workspace changes in an attempt's pod: its image, its first process, and its folders."""

from collections.abc import Sequence
from pathlib import Path

from rollmesh.config import Config
from rollmesh.errors import UsageError
from rollmesh.executor.commands import RESULT_DESCRIPTOR
from rollmesh.json_types import Json
from rollmesh.workspaces.plan import (
    HOST,
    TESTS,
    Surroundings,
    TaskPlan,
)
from rollmesh_runner.launchers.kubernetes.confinement import PREFIX, ROOT_CAPABILITIES, security_context
from rollmesh_runner.launchers.kubernetes.sidecars import mount
from rollmesh_runner.workspace.sandbox import FIXED_FOLDERS
from rollmesh_sidecar import handover

AGENT_FOLDER = "/opt/agent"
"""What `agent.image` holds there is shown in the same place, read-only."""

_BUSYBOX = str(handover.FILES / "busybox")
_RUN_MODULE = [_BUSYBOX, "sh", str(handover.RUN_MODULE)]
# A task's server may listen on a low port, as it can in Docker.
_COMMANDS_CAPABILITIES = [*ROOT_CAPABILITIES, "NET_BIND_SERVICE"]
# The executor alone has these. With them it makes each command its user's, and takes them away for good.
_EXECUTORS_CAPABILITIES = ["SETUID", "SETGID", "SETPCAP"]


class PodPrograms:
    def __init__(self, config: Config, working_folder: str) -> None:
        self._agent = config.agent
        self._project = AGENT_FOLDER if config.agent.image else working_folder

    def command(self, words: Sequence[str]) -> list[str]:
        return list(words)

    def python(self, script: str, entry: str) -> list[str]:
        python = self._agent.python or (f"{AGENT_FOLDER}/bin/python3" if self._agent.image else "python3")
        return [python, "-u", script, entry, f"/dev/fd/{RESULT_DESCRIPTOR}", self._project]

    def module(self, name: str) -> list[str]:
        return [*_RUN_MODULE, name]


def check_plan(plan: TaskPlan) -> None:
    for image in (one.image for one in plan.all_surroundings):
        if image == HOST:
            raise UsageError("workspace.image: a pod needs the name of an image, and `host` is this machine's programs")
        if not image.name:
            raise UsageError(
                f"a pod can't build {image}. Build and push it, and name it in the task's `docker_image`, or in "
                "workspace.image, such as REGISTRY/tasks:{{ task.id }}."
            )
    if any(step.verifier.network and not step.verifier.elsewhere for step in plan.steps if step.verifier):
        raise UsageError(
            "verifier.network: a pod's containers share one network. Set verifier.fresh, which gives the tests a pod "
            "of their own, or name their hosts in runner.kubernetes.allowed_hosts."
        )


def furnish(pod: Json, container: Json, surroundings: Surroundings, agents_image: str | None) -> None:
    container.pop("args", None)
    container["image"] = surroundings.image.name
    container["command"] = [*_RUN_MODULE, "rollmesh.executor.pod", str(handover.EXECUTOR), *_COMMANDS_CAPABILITIES]
    container["securityContext"] |= security_context(0, _COMMANDS_CAPABILITIES + _EXECUTORS_CAPABILITIES)
    container["resources"] = _resources(container["resources"], surroundings)
    for folder in FIXED_FOLDERS:
        if not (folder == TESTS and surroundings.holds_tests):
            container["volumeMounts"].append(_scratch(pod, folder))
    if agents_image:
        shown = _scratch(pod, AGENT_FOLDER)
        container["volumeMounts"].append(shown | {"readOnly": True})
        pod["initContainers"].append(_copier(agents_image, shown, container["resources"]))


def _scratch(pod: Json, folder: str) -> Json:
    name = PREFIX + "-".join(Path(folder).parts[1:])
    pod["volumes"].append({"name": name, "emptyDir": {}})
    return {"name": name, "mountPath": folder}


def _copier(image: str, shown: Json, resources: Json) -> Json:
    """Not every node can mount an image as a volume, and one that can't says nothing."""
    return {
        "name": f"{PREFIX}agent-files",
        "image": image,
        "command": [_BUSYBOX, "cp", "-dR", f"{AGENT_FOLDER}/.", "/rollmesh/agent"],
        "resources": resources,
        "securityContext": security_context(0),
        "volumeMounts": [mount(handover.FILES), shown | {"mountPath": "/rollmesh/agent"}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _resources(given: Json, surroundings: Surroundings) -> Json:
    """A task's own are its limits. What it requests is left to the config, but is never more than those."""
    sizes = {"memory": surroundings.memory_megabytes, "ephemeral-storage": surroundings.storage_megabytes}
    own = {name: f"{size}Mi" for name, size in sizes.items() if size}
    own |= {"cpu": str(surroundings.cpus)} if surroundings.cpus else {}
    from kubernetes.utils import parse_quantity  # the preflight imports this module without that extra

    asked = {"ephemeral-storage": "0"} | given.get("requests", {})
    requests = asked | {
        name: own[name] for name in own if parse_quantity(asked.get(name, own[name])) > parse_quantity(own[name])
    }
    return given | {"limits": given.get("limits", {}) | own, "requests": requests} if own else given
