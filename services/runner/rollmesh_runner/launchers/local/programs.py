"""Finding an agent's programs, and the files that they need in order to run."""

import functools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from rollmesh.config import Config
from rollmesh.errors import UsageError
from rollmesh.rpc.credentials import environment_without_credentials
from rollmesh.runtime.processes import describe_exit

# setuptools installs some editable packages through a finder, and not through sys.path.
_ASK_PYTHON = """
import json, sys
finders = [module for name, module in sys.modules.items() if name.startswith("__editable__")]
mapped = [path for finder in finders for path in getattr(finder, "MAPPING", {}).values()]
print(json.dumps([sys.executable, [sys.prefix, sys.base_prefix], [*sys.path[1:], *mapped]]))
"""
_PARTS_OF_A_PREFIX = ("bin", "lib", "lib64", "libexec", "pyvenv.cfg")


@dataclass(frozen=True)
class Python:
    executable: str
    """The interpreter itself, even if it was reached through a wrapper such as pyenv's."""
    installation: tuple[Path, ...]
    libraries: tuple[Path, ...]
    """What it imports from outside its installation, such as editable packages."""


def search_path() -> str:
    """So that `python` in a command is the one that Rollmesh is installed in, even if that was never activated."""
    return os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])


def find_program(name: str, key: str, config: Config) -> str:
    """Where an agent's program is, as the agent itself would look for it."""
    path = config.agent.env.get("PATH") or search_path()
    if found := shutil.which(str(config.project / name) if os.sep in name else name, path=path):
        return found
    raise UsageError(f"{key}: {name!r} is not a program on PATH, or an executable file in {config.project}")


def agent_python(config: Config) -> str:
    return find_program(config.agent.python, "agent.python", config) if config.agent.python else sys.executable


def pythons(config: Config) -> list[Python]:
    """The agent's Python first, then any other that its command may start."""
    programs = [agent_python(config)]
    if command := config.agent.command:
        program = find_program(command[0], "agent.command", config)
        programs += [sys.executable, *([program] if Path(program).name.startswith("python") else [])]
    import_path = config.agent.env.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    return [inspect_python(program, config.project, import_path) for program in dict.fromkeys(programs)]


@functools.cache
def inspect_python(program: str, folder: Path, import_path: str) -> Python:
    env = environment_without_credentials() | {"PYTHONPATH": import_path, "PYTHONSAFEPATH": ""}
    command = [program, "-c", _ASK_PYTHON]
    done = subprocess.run(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    try:
        executable, prefixes, imports = json.loads(done.stdout.strip().rpartition(b"\n")[2])
    except (ValueError, TypeError):
        raise UsageError(f"agent: {program} {describe_exit(done.returncode)}, and is not a working Python") from None
    installation = [Path(executable), *(part for prefix in prefixes for part in _whole_or_parts(Path(prefix)))]
    libraries = [path for path in map(folder.joinpath, imports) if not any(map(path.is_relative_to, prefixes))]
    return Python(executable, tuple(installation), tuple(libraries))


def files_of_program(program: Path) -> list[Path]:
    """A program, its neighbours in a `bin` folder, and the libraries beside that."""
    places = {program, program.resolve()}
    prefixes = [place.parents[1] for place in places if place.parent.name == "bin"]
    return [program, *(prefix / part for prefix in prefixes for part in _PARTS_OF_A_PREFIX)]


def _whole_or_parts(prefix: Path) -> list[Path]:
    holds_more = (Path.home() / ".local").resolve().is_relative_to(prefix.resolve())
    return [prefix / part for part in _PARTS_OF_A_PREFIX] if holds_more else [prefix]
