"""One task's workspace, steps and tests, with every template and default resolved."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

TESTS, SOLUTION, LOGS = "/tests", "/solution", "/logs"
VERIFIER_LOGS, AGENT_LOGS, ARTIFACTS = (f"{LOGS}/{name}" for name in ("verifier", "agent", "artifacts"))


@dataclass(frozen=True)
class Image:
    name: str = ""
    context: Path | None = None
    """A folder with a Dockerfile, in place of a name."""
    build_timeout: float = 600

    def __str__(self) -> str:
        return self.name or f"{self.context}/Dockerfile"


HOST = Image("host")


@dataclass(frozen=True)
class Surroundings:
    """What a launcher makes a sandbox from."""

    image: Image = HOST
    path: str | None = "/workspace"
    """None for the image's working folder."""
    files: Path | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    user: str | None = None
    """Who owns the files. None for the image's user."""
    cpus: float | None = None
    memory_megabytes: int | None = None
    storage_megabytes: int | None = None
    starts_entrypoint: bool = False
    entrypoint: tuple[str, ...] = ()
    """The one in the task's Dockerfile, for a launcher that can't read the image's."""
    holds_tests: bool = False
    """Whether the image has /tests itself, as one that was built for a verifier may."""


@dataclass(frozen=True)
class Script:
    command: tuple[str, ...]
    timeout: float = 600
    files: tuple[Path, ...] = ()
    """Folders that are copied in first, each over the one before."""
    env: Mapping[str, str] = field(default_factory=dict)
    user: str | None = None


@dataclass(frozen=True)
class HealthCheck:
    script: Script
    interval: float
    retries: int
    start_period: float
    start_interval: float


@dataclass(frozen=True)
class Verifier:
    script: Script
    reward: Literal["exit_status", "file"] = "exit_status"
    network: bool = False
    keep_processes: bool = False
    elsewhere: Surroundings | None = None
    """A clean sandbox to run in, in place of the agent's."""
    carries_workspace: bool = True
    artifacts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """More paths to carry there, each with patterns to leave out."""
    collect: tuple[Script, ...] = ()
    """What runs in the agent's sandbox before anything is carried."""


@dataclass(frozen=True)
class Step:
    """One run of the agent. Only a Harbor task has several."""

    name: str = ""
    instruction: str | None = None
    """In place of the task's."""
    files: Path | None = None
    setup: tuple[Script, ...] = ()
    health_checks: tuple[HealthCheck, ...] = ()
    timeout: float = 300
    user: str | None = None
    verifier: Verifier | None = None
    solution: Script | None = None
    least_rewards: Mapping[str, float] = field(default_factory=dict)
    """A score under one of these ends the attempt."""


@dataclass(frozen=True)
class TaskPlan:
    surroundings: Surroundings
    steps: tuple[Step, ...]
    last_step_decides: bool = False
    """Otherwise the score is the mean over the steps that ran."""

    @property
    def all_surroundings(self) -> list[Surroundings]:
        elsewhere = (step.verifier.elsewhere for step in self.steps if step.verifier)
        return [self.surroundings, *filter(None, elsewhere)]

    @property
    def secrets(self) -> list[Path]:
        """The folders of its tests and solutions."""
        scripts = [one for step in self.steps for one in (step.verifier and step.verifier.script, step.solution) if one]
        return [folder for script in scripts for folder in script.files]
