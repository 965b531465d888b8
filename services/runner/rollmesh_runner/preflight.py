"""Checks, before any long work, that a project's agent and graders can run here."""

import asyncio
import re
from typing import Any

from rollmesh.config import Config
from rollmesh.datasets import hide
from rollmesh.errors import UsageError
from rollmesh.runtime.processes import reserved_ports
from rollmesh_runner.grading.graders import Graders
from rollmesh_runner.launchers.agent_env import EnvTemplates, mesh_variables
from rollmesh_runner.launchers.kubernetes.preflight import check_pods
from rollmesh_runner.launchers.local.fork_client import NO_ATTEMPT, start_fork_server
from rollmesh_runner.launchers.local.programs import find_program
from rollmesh_runner.launchers.local.sandbox.bubblewrap import why_none
from rollmesh_sidecar.envoy.process import find_envoy

_ANYTHING, _BROKEN_CODE = re.compile(""), re.compile("(ModuleNotFound|Import|Syntax|Indentation)Error")
_SANDBOX_SIGNS = re.compile(r"\[Errno|Connection")
_SANDBOX_HINT = "\nIt ran in a sandbox, which sandbox.readable, sandbox.writable and sandbox.network open further."


async def check_agent(config: Config, task: dict[str, Any]) -> None:
    """Import the agent in a process of its own, with the environment that it would have for this task."""
    task = hide(task, config.data.hidden)
    env = EnvTemplates(config.agent.env).render(task)
    if config.runner.kind == "kubernetes":
        check_pods(config, task, env)
    else:
        await _load(config, task, env)


async def check_agent_without_task(config: Config) -> None:
    """For a machine with no data. Only missing or broken code counts if the agent may want a task's variables."""
    constant = EnvTemplates(config.agent.env).constant
    await _load(config, {}, constant, counts=_ANYTHING if constant == config.agent.env else _BROKEN_CODE)


async def _load(config: Config, task: dict[str, Any], env: dict[str, str], counts: re.Pattern[str] = _ANYTHING) -> None:
    sandboxed = not why_none(config)
    if not (config.agent.entry or config.agent.command):
        raise UsageError("agent.job_template: it needs runner.kind=kubernetes. Here, give `entry` or `command`.")
    find_envoy(config.runner.envoy)
    if config.agent.command:
        find_program(config.agent.command[0], "agent.command", config)
        return
    with reserved_ports(1) as (port,):
        env = mesh_variables(f"http://127.0.0.1:{port}", "none", NO_ATTEMPT, task_file="") | env
        async with start_fork_server(config, warm=False) as forks:
            result = await forks.run(task, env, lambda: asyncio.sleep(max(config.agent.timeout, 120)), True)
    if result.failure.fault and counts.match(result.failure.error):
        error = result.failure.error
        hint = _SANDBOX_HINT if sandboxed and _SANDBOX_SIGNS.search(error) else ""
        raise UsageError(f"agent.entry: cannot load {config.agent.entry} from {config.project}: {error}{hint}")


async def check_graders(config: Config) -> None:
    async with Graders(config):
        pass
