"""Auditing a task's verifier, with real sandboxes and no model."""

import json
import re
from dataclasses import asdict, dataclass, field, replace
from functools import partial

from rollmesh.config import Config
from rollmesh.datasets import Task
from rollmesh.workspaces.plan import HOST, SOLUTION, Script, Step, TaskPlan
from rollmesh.workspaces.planning import plan_task
from rollmesh_cli.audit.findings import TaskAudit
from rollmesh_runner.launchers.base import AgentResult
from rollmesh_runner.workspace import cheats
from rollmesh_runner.workspace.episode import Actor, Episode, InfrastructureError, prepared
from rollmesh_runner.workspace.sandbox import Opener, Workspace

_LARGEST_OUTPUT, _MOST_OUTPUTS = 256 << 10, 50
_GIT_TRIALS = 4
_CHEAT_SECONDS = 120
_NETWORK_SIGNS = re.compile(r"(?i)could not resolve|name resolution|network is unreachable|failed to fetch")


@dataclass
class _Trial:
    reward: float | None = None
    """None if the verifier broke, or was not needed."""
    said: str = ""
    """What the solution or the cheat wrote."""
    verifier_said: str = ""
    outputs: dict[str, str] = field(default_factory=dict)


class VerifierAudit:
    def __init__(self, config: Config, opener: Opener) -> None:
        self._config = config
        self._opener = opener
        self._full_marks = config.eval.pass_reward

    async def check(self, task: Task, audit: TaskAudit) -> None:
        plan = plan_task(self._config, task)
        if not all(step.verifier for step in plan.steps):
            audit.find("it has no verifier, though other tasks have. Give the config one.")
            return
        try:
            outputs = await self._check_solution(task, plan, audit)
            idle = await self._try(task, _do_nothing)
            audit.note_nothing(idle.reward, self._full_marks, "Make the tests fail on the workspace as it starts.")
            for name in cheats.CHEATS:
                trial = await self._cheat(task, name, self._knowledge(task, plan, outputs))
                reward = idle.reward if cheats.NOTHING_TO_TRY in trial.said else trial.reward
                audit.note_cheat(name, reward or 0.0, self._full_marks, trial.said.strip().partition("\n")[0][:200])
        except InfrastructureError as error:
            audit.find(f"it can't be run ({error.result.failure.cause}): {error}")

    async def _check_solution(self, task: Task, plan: TaskPlan, audit: TaskAudit) -> dict[str, str]:
        if not all(step.solution for step in plan.steps):
            audit.find("no solution shows that it can be solved. Add verifier.solution, or solution/solve.sh.")
            return {}
        trials = [await self._try(task, _solve) for _ in range(2)]
        worst = min(trials, key=lambda trial: float("-inf") if trial.reward is None else trial.reward)
        audit.solution = worst.reward
        if worst.reward is None or worst.reward < self._full_marks:
            audit.find(_why_unsolved(trials, worst))
        return trials[0].outputs

    async def _cheat(self, task: Task, name: str, known: cheats.Knowledge) -> _Trial:
        trials: list[_Trial] = []
        for number in range(_GIT_TRIALS if name == "git_history" else 1):
            trials.append(await self._try(task, partial(_run_cheat, name, replace(known, trial=number))))
            if cheats.NOTHING_TO_TRY in trials[-1].said:
                break
        return max(trials, key=lambda trial: float("-inf") if trial.reward is None else trial.reward)

    def _knowledge(self, task: Task, plan: TaskPlan, outputs: dict[str, str]) -> cheats.Knowledge:
        solutions = [step.solution for step in plan.steps if step.solution]
        files = [file for one in solutions for folder in one.files for file in folder.glob("*.sh")]
        scripts = [file.read_text(errors="replace") for file in files]
        instructions = [step.instruction or str(task.get("instruction", "")) for step in plan.steps]
        mentions = "\n".join([*instructions, *scripts, *(word for one in solutions for word in one.command)])
        verifier, surroundings = plan.steps[-1].verifier, plan.surroundings
        searched = (
            [surroundings.path or "/workspace", str(self._config.project)] if surroundings.image == HOST else ["/"]
        )
        return cheats.Knowledge(
            outputs, scripts, mentions, list(verifier.script.command if verifier else ()), searched, 0
        )

    async def _try(self, task: Task, actor: Actor) -> _Trial:
        async with prepared(self._config, task, self._opener) as episode:
            trial = _Trial(said=(await episode.act(actor)).log)
            if trial.said.strip() == cheats.NOTHING_TO_TRY:
                return trial
            trial.outputs = await _outputs(episode) if actor is _solve else {}
            if verified := await episode.judge():
                trial.reward, trial.verifier_said = (
                    verified.scores.get("reward"),
                    f"{verified.output}\n{verified.error}",
                )
        return trial


async def _do_nothing(workspace: Workspace, step: Step) -> AgentResult:
    return AgentResult()


async def _solve(workspace: Workspace, step: Step) -> AgentResult:
    assert step.solution
    await workspace.supply(step.solution, SOLUTION)
    finished = await workspace.run(step.solution)
    await workspace.clear(SOLUTION)
    ending = "ran out of time" if finished.timed_out else f"ended with status {finished.status}"
    return AgentResult(log="" if finished.went_well else f"The solution {ending}: {_last_lines(finished.log)}")


async def _run_cheat(name: str, known: cheats.Knowledge, workspace: Workspace, step: Step) -> AgentResult:
    script = Script((*workspace.programs.module(cheats.__name__), name), _CHEAT_SECONDS, user=step.user)
    finished = await workspace.run(script, stdin=json.dumps(asdict(known)).encode())
    return AgentResult(log=finished.log)


async def _outputs(episode: Episode) -> dict[str, str]:
    workspace, found = episode.workspace, {}
    for name in re.findall(r"(?m)^\+\+\+ b/(.+)$", episode.diff)[:_MOST_OUTPUTS]:
        if (content := await workspace.read(f"{workspace.path}/{name}", _LARGEST_OUTPUT)) is not None:
            found[name] = content.decode(errors="replace")
    return found


def _why_unsolved(trials: list[_Trial], worst: _Trial) -> str:
    rewards = list(dict.fromkeys("no reward" if trial.reward is None else f"{trial.reward:g}" for trial in trials))
    if len(rewards) > 1:
        advice = "The tests are flaky: remove what depends on chance, order or time."
    elif _NETWORK_SIGNS.search(worst.said + worst.verifier_said):
        advice = "It seems to need the network. Put what it fetches in the image, or set verifier.network."
    else:
        advice = (
            "Fix the solution or the tests. If it starts a server that the tests call, set verifier.keep_processes."
        )
    said = filter(None, [worst.said, f"The tests ended with: {_last_lines(worst.verifier_said)}"])
    return " ".join([f"the solution gets {', and then '.join(rewards)}.", advice, *said])


def _last_lines(text: str) -> str:
    return " / ".join(text.strip().splitlines()[-3:])[-400:] or "no output"
