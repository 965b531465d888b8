"""Runs `agent.entry` in a pod or a workspace. It is copied there with the two modules that it needs."""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path


def main(entry: str, output: str, project: str = "") -> None:
    # So that `python` is this one, also when `agent.python` names an environment that the image never activated.
    folder, name = os.path.split(sys.executable)
    if not project and shutil.which(name) != sys.executable:
        os.environ["PATH"] = os.pathsep.join([folder, *os.get_exec_path()])
    # These are too large for a container's environment, but not for that of a process which is already running.
    os.environ.update(json.loads(Path(__file__).with_name("env.json").read_bytes()))
    python_agent = importlib.import_module("python_agent")
    # An agent that does import Rollmesh must get the real package.
    for name in ("python_agent", "rollmesh", "rollmesh.entry"):
        del sys.modules[name]
    sys.path[0] = project or os.getcwd()
    result = os.open(output, os.O_WRONLY | os.O_CREAT, 0o644)
    python_agent.run(entry, os.environ["ROLLMESH_TASK_FILE"], False, result, sys.path[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
