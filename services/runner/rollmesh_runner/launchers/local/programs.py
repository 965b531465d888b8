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
    import_folders: tuple[Path, ...]


def activation(config: Config) -> dict[str, str]:
    """The variables that make `python` the agent's own, even if its environment was never activated."""
    command = config.agent.command
    if config.agent.python:
        folder = _folder_of(agent_python(config), config)
    elif command and is_python(command[0]):
        folder = _folder_of(find_program(command[0], "agent.command", config), config)
    else:
        return {"PATH": _search_path()}
    is_virtual = folder.with_name("pyvenv.cfg").is_file()
    return {"PATH": _search_path(folder)} | ({"VIRTUAL_ENV": str(folder.parent)} if is_virtual else {})


def find_program(name: str, key: str, config: Config) -> str:
    """Where an agent's program is, as the agent itself would look for it."""
    first = [_folder_of(agent_python(config), config)] if config.agent.python and key != "agent.python" else []
    path = config.agent.env.get("PATH") or _search_path(*first)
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
        programs += [sys.executable, *([program] if is_python(program) else [])]
    return [inspected(program, config) for program in dict.fromkeys(programs)]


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
    return Python(executable, tuple(installation), tuple(libraries), tuple(map(folder.joinpath, imports)))


def files_of_program(program: Path) -> list[Path]:
    """A program, its neighbours in a `bin` folder, and the libraries beside that."""
    places = {program, program.resolve()}
    prefixes = [place.parents[1] for place in places if place.parent.name == "bin"]
    return [program, *(prefix / part for prefix in prefixes for part in _PARTS_OF_A_PREFIX)]


def _search_path(*first: Path) -> str:
    """Rollmesh's own environment comes before the rest, since an agent that names no Python runs in that one."""
    return os.pathsep.join([*map(str, first), str(Path(sys.executable).parent), *os.get_exec_path()])


def is_python(program: str) -> bool:
    return Path(program).name.startswith("python")


def inspected(program: str, config: Config) -> Python:
    import_path = config.agent.env.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    return inspect_python(program, config.project, import_path)


def _folder_of(python: str, config: Config) -> Path:
    return Path(inspected(python, config).executable).parent


def _whole_or_parts(prefix: Path) -> list[Path]:
    holds_more = (Path.home() / ".local").resolve().is_relative_to(prefix.resolve())
    return [prefix / part for part in _PARTS_OF_A_PREFIX] if holds_more else [prefix]
