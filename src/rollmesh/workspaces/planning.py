"""A task's plan: what a Harbor task brings, or else the defaults, with the config's keys laid over that."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollmesh.config import Config
from rollmesh.config.workspace import VerifierConfig, WorkspaceConfig
from rollmesh.errors import UsageError
from rollmesh.json_types import Json
from rollmesh.rpc.credentials import environment_without_credentials
from rollmesh.templates import render
from rollmesh.workspaces.harbor_format import read_task, task_digest
from rollmesh.workspaces.harbor_plan import HarborTask
from rollmesh.workspaces.plan import (
    HOST,
    LOGS,
    SOLUTION,
    TESTS,
    Image,
    Script,
    Step,
    Surroundings,
    TaskPlan,
    Verifier,
)

_TEST_SCRIPT = ("bash", f"{TESTS}/test.sh")
_TAKEN = (TESTS, SOLUTION, LOGS, "/rollmesh", "/proc", "/dev", "/sys")


def plan_task(config: Config, task: Json) -> TaskPlan:
    """Raises UsageError if the task does not fit the config, or its files are not here."""
    workspace = config.workspace or WorkspaceConfig()
    base = _own_plan(config, task)
    files = task_folder("workspace.files", workspace.files, config, task)
    surroundings = replace(base.surroundings, **_given(path=workspace.path, files=files))
    if workspace.image:
        name = render("workspace.image", workspace.image, task)
        surroundings = replace(surroundings, image=Image(name))
    first, *later = (_step(step, base.surroundings, surroundings, config, task) for step in base.steps)
    if workspace.setup:
        first = replace(first, setup=(Script(tuple(workspace.setup), workspace.setup_timeout), *first.setup))
    plan = replace(base, surroundings=surroundings, steps=(first, *later))
    _check(plan, harbor_folder(config, task) or "workspace.image")
    return plan


def harbor_folder(config: Config, task: Json) -> Path | None:
    origin = task.get("harbor") if config.data.has_harbor_tasks else None
    return Path(os.path.normpath(config.project / origin["path"])) if isinstance(origin, dict) else None


def task_folder(key: str, template: str | None, config: Config, task: Json) -> Path | None:
    if template is None:
        return None
    folder, root = _absolute(config, render(key, template, task)), fixed_part(template, config)
    if root != config.project and not folder.is_relative_to(root):
        raise UsageError(f"{key}: with this task it is {folder}, which is outside {root}")
    if not folder.is_dir():
        raise UsageError(f"{key}: {folder} is not a folder")
    return folder


def fixed_part(template: str, config: Config) -> Path:
    """The folder that a path's template names before any of the task's fields."""
    fixed, *rest = re.split(r"\{[{%#]", template, maxsplit=1)
    return _absolute(config, os.path.dirname(fixed) if rest else fixed)


def _absolute(config: Config, path: str) -> Path:
    return Path(os.path.normpath(config.project / os.path.expanduser(path)))


def _own_plan(config: Config, task: Json) -> TaskPlan:
    if not (folder := harbor_folder(config, task)):
        verifier = Verifier(Script(_TEST_SCRIPT)) if config.verifier else None
        return TaskPlan(Surroundings(), (Step(timeout=config.agent.timeout, verifier=verifier),))
    table = read_task(folder)
    if task_digest(folder, table) != task["harbor"]["digest"]:
        raise UsageError(f"{folder}: its settings, instructions or tests are not those that the run started with")
    variables = {
        name: text for name, text in environment_without_credentials().items() if name not in config.key_variables
    }
    harbor = HarborTask(folder, table, variables, config.agent.timeout)
    plan = harbor.plan()
    if config.workspace and config.workspace.image and not plan.surroundings.path:
        path = harbor.dockerfiles_folder() or ("/app" if config.workspace.image == HOST.name else None)
        plan = replace(plan, surroundings=replace(plan.surroundings, path=path))
    return plan


def _step(step: Step, own: Surroundings, surroundings: Surroundings, config: Config, task: Json) -> Step:
    if "timeout" in config.agent.model_fields_set:
        step = replace(step, timeout=config.agent.timeout)
    if not step.verifier:
        return step
    given = config.verifier or VerifierConfig()
    if given.solution:
        files = task_folder("verifier.solution.files", given.solution.files, config, task)
        solution = Script(tuple(given.solution.command), step.timeout, (files,) if files else (), user=step.user)
        step = replace(step, solution=solution)
    assert step.verifier
    return replace(step, verifier=_verifier(step.verifier, given, own, surroundings, config, task))


def _verifier(
    verifier: Verifier, given: VerifierConfig, own: Surroundings, surroundings: Surroundings, config: Config, task: Json
) -> Verifier:
    files = task_folder("verifier.files", given.files, config, task)
    env = {name: render(f"verifier.env.{name}", text, task) for name, text in given.env.items()}
    changes = _given(command=given.command and tuple(given.command), timeout=given.timeout, files=files and (files,))
    script = replace(verifier.script, env={**verifier.script.env, **env}, **changes)
    elsewhere = None if given.fresh is False else verifier.elsewhere
    if elsewhere and elsewhere.image == own.image:
        elsewhere = replace(elsewhere, image=surroundings.image, path=elsewhere.path or surroundings.path)
    if given.fresh and not elsewhere:
        elsewhere = replace(surroundings, files=None, starts_entrypoint=False)
    settings = _given(network=given.network, keep_processes=given.keep_processes, reward=given.reward)
    return replace(verifier, script=script, elsewhere=elsewhere, **settings)


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _check(plan: TaskPlan, origin: Path | str) -> None:
    for one in plan.all_surroundings:
        if not (one.image.name or one.image.context):
            raise UsageError(f"{origin}: it names no image, and has no environment/Dockerfile")
        if one.image.name.startswith("-") or re.search(r"\s", one.image.name):
            raise UsageError(f"{origin}: {one.image.name!r} is not the name of an image")
        if one.path and (taken := next((path for path in _TAKEN if Path(one.path).is_relative_to(path)), None)):
            raise UsageError(f"workspace.path: {one.path} can't be the workspace, since {taken} has another use")
    if (files := plan.surroundings.files) and any(
        files.resolve().is_relative_to(one.resolve()) for one in plan.secrets
    ):
        raise UsageError(f"workspace.files: {files} is a folder of the tests or the solution, which must stay hidden")
    for verifier in filter(None, (step.verifier for step in plan.steps)):
        _check_script(verifier)


def _check_script(verifier: Verifier) -> None:
    """Once the agent has run, a missing script could not be told from one that the agent broke."""
    script = verifier.script
    if not script.files and verifier.elsewhere and verifier.elsewhere.holds_tests:
        return
    for name in (
        word.removeprefix(f"{TESTS}/") for word in script.command[:2] if re.fullmatch(rf"{TESTS}/[\w./-]+", word)
    ):
        found = [folder / name for folder in script.files if (folder / name).exists()]
        if not found:
            where = f"{script.files[-1]} has no {name}" if script.files else "no folder of tests is given"
            raise UsageError(f"verifier: it runs {TESTS}/{name}, but {where}")
