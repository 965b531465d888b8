"""The files with which a Python agent is started where Rollmesh is not installed."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import orjson

import rollmesh.entry
from rollmesh_runner.launchers import start_agent
from rollmesh_runner.launchers.local.forkserver import python_agent

SCRIPT = "python/start.py"
_MODULES = {SCRIPT: start_agent, "python/python_agent.py": python_agent, "python/rollmesh/entry.py": rollmesh.entry}


def for_entry(large_variables: Mapping[str, str]) -> dict[str, bytes]:
    """`large_variables` are too large for a program to be started with."""
    return _sources() | {"python/rollmesh/__init__.py": b"", "python/env.json": orjson.dumps(large_variables)}


@cache
def _sources() -> dict[str, bytes]:
    return {name: Path(module.__file__ or "").read_bytes() for name, module in _MODULES.items()}
