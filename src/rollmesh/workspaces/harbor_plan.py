"""From a Harbor task's folder to its plan."""

import contextlib
import json
import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from rollmesh.errors import UsageError
from rollmesh.workspaces.harbor_format import (
    TASK_FILE,
    EnvironmentTable,
    HealthCheckTable,
    StepTable,
    TaskTable,
    read_instruction,
    step_folders,
)
from rollmesh.workspaces.plan import (
    ARTIFACTS,
    SOLUTION,
    TESTS,
    HealthCheck,
    Image,
    Script,
    Step,
    Surroundings,
    TaskPlan,
    Verifier,
)

# Where the harnesses are told to look. `$0` is the task's folder of skills.
_LINK_SKILLS = 'for d in /rollmesh/work/.claude /rollmesh/work/.codex; do mkdir -p $d && ln -s "$0" $d/skills; done'


class HarborTask:
    def __init__(self, folder: Path, table: TaskTable, variables: Mapping[str, str], default_timeout: float) -> None:
        """`variables` are those of this machine that the task may name."""
        self._folder = folder
        self._table = table
        self._variables = variables
        self._default_timeout = default_timeout

    def plan(self) -> TaskPlan:
        table, context = self._table, self._folder / "environment"
        surroundings = self._surroundings(table.environment, context)
        # With no Dockerfile to use them, the folder's files are the workspace's.
        files = context if context.is_dir() and not (context / "Dockerfile").exists() else None
        surroundings = replace(
            surroundings, files=files, user=table.agent.user, starts_entrypoint=True, entrypoint=self._entrypoint()
        )
        pairs = zip(table.steps or [StepTable(name="only")], step_folders(self._folder, table), strict=True)
        first, *later = (self._step(step, folder, surroundings) for step, folder in pairs)
        skills = table.environment.skills_dir
        setup = (Script(("sh", "-c", _LINK_SKILLS, skills), user=first.user),) if skills else ()
        checks = _checks(table.environment.healthcheck)
        first = replace(first, setup=setup + first.setup, health_checks=checks + first.health_checks)
        return TaskPlan(surroundings, (first, *later), table.multi_step_reward_strategy == "final")

    def dockerfiles_folder(self) -> str | None:
        """The last WORKDIR, for when the task runs in another image than its own."""
        found = [folder for folder in self._instructions("WORKDIR") if re.fullmatch(r"/\S*", folder)]
        return posixpath.normpath(found[-1]) if found else None

    def _entrypoint(self) -> tuple[str, ...]:
        if not (found := self._instructions("ENTRYPOINT")):
            return ()
        with contextlib.suppress(ValueError):
            if isinstance(words := json.loads(found[-1]), list):
                return tuple(map(str, words))
        return ("/bin/sh", "-c", found[-1])

    def _instructions(self, name: str) -> list[str]:
        """The arguments of each instruction of that name in the Dockerfile."""
        file = self._folder / "environment" / "Dockerfile"
        text = file.read_text(errors="replace") if file.exists() else ""
        return re.findall(rf"(?im)^\s*{name}[ \t]+(.*\S)", re.sub(r"\\[ \t]*\n", "", text))

    def _surroundings(self, environment: EnvironmentTable, context: Path) -> Surroundings:
        name, has_dockerfile = environment.docker_image or "", (context / "Dockerfile").exists()
        return Surroundings(
            image=Image(name, context if has_dockerfile and not name else None, environment.build_timeout_sec),
            path=environment.workdir and posixpath.normpath(posixpath.join("/", environment.workdir)),
            env=self._resolved(environment.env),
            cpus=environment.cpus,
            memory_megabytes=environment.memory_mb,
            storage_megabytes=environment.storage_mb,
        )

    def _step(self, step: StepTable, folder: Path, surroundings: Surroundings) -> Step:
        table, least = self._table, step.min_reward
        user, timeout = step.agent.user or table.agent.user, step.agent.timeout_sec or table.agent.timeout_sec
        timeout = timeout or self._default_timeout
        workdir, solution = folder / "workdir", folder / "solution"
        solve = Script((f"{SOLUTION}/solve.sh",), timeout, (solution,), self._resolved(table.solution.env), user)
        return Step(
            name=step.name if table.steps else "",
            instruction=read_instruction(folder) if table.steps else None,
            files=workdir if table.steps and workdir.is_dir() else None,
            setup=(Script(("bash", "setup.sh"), user=user),) if table.steps and (workdir / "setup.sh").exists() else (),
            health_checks=_checks(step.healthcheck),
            timeout=timeout,
            user=user,
            verifier=self._verifier(step, folder, surroundings),
            solution=solve if (solution / "solve.sh").exists() else None,
            least_rewards=least if isinstance(least, dict) else {} if least is None else {"reward": least},
        )

    def _verifier(self, step: StepTable, folder: Path, surroundings: Surroundings) -> Verifier:
        own, shared = step.verifier, self._table.verifier
        tests = tuple(one / "tests" for one in dict.fromkeys([self._folder, folder]) if (one / "tests").is_dir())
        timeout, env = own.timeout_sec or shared.timeout_sec or 600, self._resolved(shared.env | own.env)
        script = Script((f"{TESTS}/test.sh",), timeout, tests, env, own.user or shared.user)
        artifacts = {one.source: tuple(one.exclude) for one in (*self._table.artifacts, *step.artifacts)}
        collect = [*shared.collect, *own.collect]
        verifier = Verifier(
            script,
            "file",
            artifacts={ARTIFACTS: ()} | artifacts,
            collect=tuple(Script(("sh", "-c", one.command), one.timeout_sec, user=one.user) for one in collect),
        )
        modes = (one.environment_mode or (one.environment and "separate") for one in (own, shared))
        if next(filter(None, modes), "shared") == "shared":
            return verifier
        environment = own.environment or shared.environment
        fallback = self._table.environment.model_copy(update={"docker_image": None})
        elsewhere = self._surroundings(environment or fallback, tests[-1] if tests else folder / "tests")
        if elsewhere.image.name or elsewhere.image.context:
            elsewhere = replace(elsewhere, holds_tests=True)
            verifier = replace(verifier, script=replace(script, files=()))
        else:
            elsewhere = replace(elsewhere, image=surroundings.image, path=elsewhere.path or surroundings.path)
        return replace(verifier, elsewhere=elsewhere, carries_workspace=False)

    def _resolved(self, env: Mapping[str, str]) -> dict[str, str]:
        return {name: self._value(value) for name, value in env.items()}

    def _value(self, text: str) -> str:
        if not (reference := re.fullmatch(r"\$\{(\w+)(?::-(.*))?\}", text, re.DOTALL)):
            return text
        if (value := self._variables.get(reference[1], reference[2])) is None:
            raise UsageError(
                f"{self._folder / TASK_FILE}: it needs the variable {reference[1]}, which is not set here, or holds "
                "a key that is kept from agents"
            )
        return value


def _checks(check: HealthCheckTable | None) -> tuple[HealthCheck, ...]:
    if not check:
        return ()
    script = Script(("sh", "-c", check.command), check.timeout_sec)
    return (HealthCheck(script, check.interval_sec, check.retries, check.start_period_sec, check.start_interval_sec),)
