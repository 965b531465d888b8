"""Kills a run's processes at random, and then checks the run through its public API alone."""

import contextlib
import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import fmean

import psutil

from rollmesh import Client, RollmeshError
from tests.support.project import Project, wait_until

VICTIMS = ["gateway", "scheduler", "runner", "envoy", "sidecar", "learner", "agent", "supervisor"]
TASKS_PER_STEP, GROUP_SIZE = 2, 3
FINAL = ("SUCCEEDED", "FAILED", "CANCELLED")

# The agent does not retry, so every fault of the mesh reaches it. Its name lets the chaos find it.
AGENT = """
import ctypes, random, time
from sdk import chat

def run(task):
    ctypes.CDLL(None).prctl(15, b"chaos-agent")
    first = chat(task["question"])
    time.sleep(random.random() / 4)
    return [task["n"], first, chat(first)]
"""
GRADER = """
def score(task, output, rollout):
    assert output[0] == task["n"] and rollout.calls == 2
    return task["n"] + sum(map(ord, output[2])) % 10 / 10
"""


@dataclass
class History:
    """What can be known of a finished run from outside."""

    acknowledged: dict = field(default_factory=dict)
    """Each rollout that the API ever showed as final, as it was shown."""
    rollouts: list = field(default_factory=list)
    calls: Counter = field(default_factory=Counter)
    metrics: list = field(default_factory=list)
    steps: int = 0
    kills: Counter = field(default_factory=Counter)
    processes_left: list = field(default_factory=list)


def violations(history):
    """Every broken promise, as a sentence."""
    found = [f"process left: {process}" for process in history.processes_left]
    now = {rollout.id: rollout for rollout in history.rollouts}
    for name, then in history.acknowledged.items():
        if name not in now or (now[name].state, now[name].reward) != (then.state, then.reward):
            found.append(f"acknowledged result lost: {name}")
    consumed = [rollout for rollout in history.rollouts if rollout.split == "train" and rollout.step is not None]
    times = Counter(rollout.task_index for rollout in consumed)
    for task in sorted({*range(history.steps * TASKS_PER_STEP), *times}):
        if times[task] != GROUP_SIZE:
            found.append(f"task {task} {'skipped' if times[task] < GROUP_SIZE else 'trained twice'}")
    if [line["step"] for line in history.metrics] != list(range(1, history.steps + 1)):
        found.append("metrics.jsonl does not have each step once")
    rewards = defaultdict(list)
    for rollout in consumed:
        if rollout.state == "SUCCEEDED" and rollout.reward is not None and history.calls[rollout.id] == 2:
            rewards[rollout.step].append(rollout.reward)
        elif "SIGKILL" not in (rollout.error or "") or rollout.reward is not None:
            found.append(f"{rollout.id} is neither whole nor an agent that was killed: {rollout.error}")
    for line in history.metrics:
        if abs((line["reward"] or 0) - fmean(rewards[line["step"]] or [0])) > 1e-9:
            found.append(f"step {line['step']} reports a reward that its rollouts do not add up to")
    return found


class Chaos:
    def __init__(self, folder, seed, postgres=None):
        self._dice = random.Random(seed)
        self._postgres = postgres
        self._stack = contextlib.ExitStack()
        self.history = History()
        self.project = Project(
            folder,
            AGENT,
            GRADER,
            train_tasks=20_000,
            train={"tasks_per_step": TASKS_PER_STEP, "group_size": GROUP_SIZE, "shuffle": False, "max_staleness": 1},
            run={"dir": "runs/test", "checkpoint_every": 3},
            mesh={"database": postgres and postgres.url, "lease_seconds": 5, "max_attempts": 100, "max_restarts": 100},
        )

    def run(self, kills):
        """Each round kills every kind of process once, in a random order."""
        kinds = VICTIMS + ["database"] * bool(self._postgres)
        victims = [kind for _ in range(kills) for kind in self._dice.sample(kinds, len(kinds))][:kills]
        with self._stack:
            self._start()
            for count, victim in enumerate(victims):
                # The other kills land wherever the mesh is, which is often in the middle of a recovery.
                if count % 3 == 0:
                    self._wait_for_a_step()
                time.sleep(self._dice.random() * 0.7)
                self._observe()
                self._kill(victim)
            self._wait_for_a_step()
        return self._finish()

    def _start(self):
        self._supervisor = self._stack.enter_context(self.project.training("--resume", "train.steps=9000"))

    def _alive(self):
        assert self._supervisor.poll() is None, self.project.printed + self.project.logs()
        return True

    def _wait_for_a_step(self):
        before = self.project.metrics()[-1:]

        def stepped():
            last = self.project.metrics()[-1:]
            return self._alive() and last and last != before and last[0]["step"] > 2

        wait_until(stepped, "a step")

    def _observe(self):
        if (self.project.run / "endpoints.json").exists() and self.project.service("scheduler"):
            with contextlib.suppress(RollmeshError), Client(self.project.run) as client:
                for rollout in client.rollouts():
                    if rollout.state in FINAL:
                        self.history.acknowledged.setdefault(rollout.id, rollout)

    def _kill(self, victim):
        if victim == "database":
            self._postgres.crash()
            time.sleep(self._dice.random())
            self._postgres.start()
        elif victim == "supervisor":
            self._stack.close()
            self._start()
        else:
            wait_until(lambda: self._alive() and self._try_to_kill(victim), f"the {victim}")
        self.history.kills[victim] += 1

    def _try_to_kill(self, victim):
        with contextlib.suppress(psutil.Error):
            if victim == "agent":
                found = next((one for one in self.project.processes() if one.name() == "chaos-agent"), None)
            else:
                found = self.project.service(victim)
            if found:
                found.kill()
                return True
        return False

    def _finish(self):
        history, project = self.history, self.project
        wait_until(lambda: not project.processes(), "the killed supervisor's processes to end")
        history.steps = len(project.metrics()) + 3
        project.train("--resume", f"train.steps={history.steps}")
        history.processes_left, history.metrics = project.processes(), project.metrics()
        with Client(project.run) as client:
            history.rollouts = list(client.rollouts())
            history.calls = Counter(record.rollout_id for record in client.tokens())
        return history
