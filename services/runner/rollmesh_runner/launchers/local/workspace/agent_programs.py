"""Starting the agent's own program in a workspace. It is this machine's, shown read-only, and never installed."""

import functools
import json
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from rollmesh.config import Config
from rollmesh.errors import UsageError
from rollmesh.executor.borrowed import borrowed, running_module
from rollmesh.executor.commands import RESULT_DESCRIPTOR
from rollmesh_runner.launchers.local.programs import (
    activation,
    agent_python,
    files_of_program,
    find_program,
    inspected,
    is_python,
)
from rollmesh_runner.launchers.local.sandbox.mounts import OUR_IMPORT_FOLDERS
from rollmesh_runner.workspace.harnesses import PROGRAMS

_SYSTEM_FOLDERS = [Path(name) for name in ("/bin", "/sbin", "/usr/bin", "/usr/sbin")]
_BORROWED_PYTHON = "rollmesh_runner.launchers.local.workspace.borrowed_python"
_borrowed = functools.cache(borrowed)


class HostPrograms:
    def __init__(self, config: Config, prefix: str) -> None:
        """`prefix` is where the sandbox shows this machine's files."""
        self._config = config
        self._prefix = prefix

    def command(self, words: Sequence[str]) -> list[str]:
        """An argument that names a file of the project is made to name it from the workspace too."""
        arguments = [self._in_project(word) or word for word in words[1:]]
        if not (program := own_program(self._config)):
            return [words[0], *arguments]
        if not self._prefix:
            return [str(program), *arguments]
        interpreter = _interpreter(program, self._config)
        starter, script = (interpreter, [self._there(program)]) if interpreter else (program, [])
        if is_python(str(starter)):
            return self._python(str(starter), [*script, *arguments])
        if starter.name == "node":
            return [*_borrowed(str(starter), self._prefix), *script, *arguments]
        is_the_images = program.parent in _SYSTEM_FOLDERS and not self._config.agent.harness
        return [words[0] if is_the_images else self._there(program), *arguments]

    def python(self, script: str, entry: str) -> list[str]:
        arguments = [script, entry, f"/dev/fd/{RESULT_DESCRIPTOR}", self._there(self._config.project)]
        return self._python(agent_python(self._config), arguments)

    def module(self, name: str) -> list[str]:
        return [*_borrowed(sys.executable, self._prefix), *running_module(name, self._our_folders())]

    def _python(self, program: str, arguments: list[str]) -> list[str]:
        python = inspected(program, self._config)
        if not self._prefix:
            return [python.executable, *arguments]
        folders = json.dumps([self._there(folder) for folder in python.import_folders])
        start = running_module(_BORROWED_PYTHON, self._our_folders())
        return [*_borrowed(python.executable, self._prefix), *start, folders, *arguments]

    def _our_folders(self) -> list[str]:
        return [self._there(folder) for folder in OUR_IMPORT_FOLDERS]

    def _there(self, path: Path) -> str:
        """Without links, as an absolute one would lead into the image."""
        return self._prefix + os.path.realpath(path) if self._prefix else str(path)

    def _in_project(self, word: str) -> str | None:
        file = self._config.project / word
        is_own = os.path.isfile(file) and file.is_relative_to(self._config.project)
        return self._there(file) if is_own else None


def own_program(config: Config) -> Path | None:
    """The harness or the command's program, if this machine has it. The image or the workspace may have it instead."""
    if name := PROGRAMS.get(config.agent.harness or ""):
        return Path(find_program(name, "agent.harness", config))
    try:
        return Path(find_program(config.agent.command[0], "agent.command", config)) if config.agent.command else None
    except UsageError:
        return None


def files_of_agent(config: Config) -> list[Path]:
    """What a sandbox has to show, beside the project and the Pythons that the config names."""
    if not (program := own_program(config)):
        return []
    # npm puts a program's native part in a package beside its own.
    packages = [folder for folder in program.resolve().parents if folder.name == "node_modules"][-1:]
    found = [*files_of_program(program), *packages]
    if interpreter := _interpreter(program, config) or (program if is_python(str(program)) else None):
        found += files_of_program(interpreter)
        found += inspected(str(interpreter), config).installation if is_python(str(interpreter)) else ()
    return found


def _interpreter(program: Path, config: Config) -> Path | None:
    """The Python or the Node.js that a script names."""
    with program.open("rb") as file:
        start = file.read(1000)
    # pip and uv name a Python whose path is long, or has a space, on a script's second line.
    named = re.match(rb"#!/bin/sh\n'''exec' ['\"]?(.+?)['\"]? \"\$0\"|#! ?(?:/usr/bin/env +(?:-S +)?)?(\S+)", start)
    name = os.fsdecode(named[1] or named[2]) if named else ""
    if not (is_python(name) or Path(name).name == "node"):
        return None
    found = shutil.which(name, path=config.agent.env.get("PATH") or activation(config)["PATH"])
    return Path(found) if found else None
