"""The local sandbox. Bubblewrap gives the fork server its view of the files, and each attempt narrows that further."""

import functools
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmesh.config import Config
from rollmesh.errors import UsageError
from rollmesh.executor.borrowed import running_module
from rollmesh_runner.launchers.local.programs import inspect_python, pythons
from rollmesh_runner.launchers.local.sandbox import namespaces
from rollmesh_runner.launchers.local.sandbox.mounts import (
    OUR_IMPORT_FOLDERS,
    View,
    bare_view,
    data_and_runs,
    project_view,
)

# The capabilities count only inside the new user namespace. They make each attempt's own, and no agent keeps them.
_NAMESPACES = "--unshare-user --unshare-pid --unshare-ipc --as-pid-1 --die-with-parent --cap-add ALL"
_LINKS = {"fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2", "ptmx": "pts/ptmx"}


@dataclass(frozen=True)
class Sandbox:
    python: list[str]
    """The command that starts the agent's Python inside."""
    plan: dict[str, Any]
    """What `namespaces.Namespaces` is made from."""


def describe_sandbox(config: Config) -> str:
    """One line for the preflight. Raises UsageError if a sandbox is required and there can be none."""
    if reason := why_none(config):
        return f"none ({reason}), so agents can read the data and all else that you can"
    settings = config.sandbox
    reach = "this machine's network" if settings.network else "no network"
    reach += f" but {', '.join(settings.allowed_hosts)}" if settings.allowed_hosts and not settings.network else ""
    writable = f", may write to {', '.join(map(str, settings.writable))}" if settings.writable else ""
    return f"bubblewrap (project read-only, data hidden, {reach}{writable})"


def why_none(config: Config) -> str | None:
    if config.runner.sandbox == "none":
        return "runner.sandbox is none"
    if (reason := _obstacle()) and config.runner.sandbox == "required":
        raise UsageError(f"runner.sandbox: a sandbox is required, but {reason}")
    return reason


def plan_sandbox(config: Config, private: Sequence[Path]) -> Sandbox:
    """A sandbox for this project's agents, which hides the `private` paths too."""
    python = [*bubblewrap(project_view(config, private), config.project), pythons(config)[0].executable]
    return Sandbox(python, namespaces_plan(config, private))


def namespaces_plan(config: Config, private: Sequence[Path]) -> dict[str, Any]:
    settings = config.sandbox
    return {
        "network": settings.network,
        "megabytes": settings.work_megabytes,
        "hidden": [str(path.resolve()) for path in (*data_and_runs(config), *settings.hidden, *private)],
        "runs": str(config.run.dir.resolve().parent),
    }


@functools.cache
def _obstacle() -> str | None:
    """Try every step of a sandbox, since a kernel or a container may allow some and refuse others."""
    if sys.platform != "linux":
        return "only Linux has one"
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed"
    view = bare_view(inspect_python(sys.executable, Path("/"), ""))
    trial = running_module(namespaces.__name__, [str(folder) for folder in OUR_IMPORT_FOLDERS])
    command = [*bubblewrap(view, Path("/")), sys.executable, *trial]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    said = done.stderr.strip().rpartition("\n")[2]
    return f"this machine refuses its namespaces: {said}" if done.returncode else None


def bubblewrap(view: View, folder: Path, options: Sequence[str] = ()) -> list[str]:
    # With --dev, a user who is not root would get a second user namespace, and lose the capabilities in the first.
    devices = [word for device in namespaces.DEVICES for word in ("--dev-bind", device, device)]
    links = [word for name, target in _LINKS.items() for word in ("--symlink", target, f"/dev/{name}")]
    folders = [word for name in (namespaces.PRIVATE, "/dev/pts", *namespaces.TEMPORARY) for word in ("--dir", name)]
    return [
        shutil.which("bwrap") or "bwrap",
        *_NAMESPACES.split(),
        *view.mounts(),
        *folders,
        *devices,
        *links,
        *options,
        *("--proc", "/proc", "--remount-ro", "/", "--chdir", str(folder), "--"),
    ]
