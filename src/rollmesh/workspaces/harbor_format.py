"""A Harbor task's folder: its task.toml, its instructions, and what in it Rollmesh cannot run."""

import hashlib
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, JsonValue, PositiveFloat, ValidationError, field_validator, model_validator

from rollmesh.errors import UsageError

TASK_FILE = "task.toml"
_COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")
_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024}


class _Table(BaseModel, frozen=True, coerce_numbers_to_str=True):
    """As in Harbor, unknown keys are ignored."""


class HealthCheckTable(_Table, frozen=True):
    command: str
    interval_sec: float = 5
    timeout_sec: PositiveFloat = 30
    start_period_sec: float = 0
    start_interval_sec: float = 5
    retries: int = 3


class EnvironmentTable(_Table, frozen=True):
    docker_image: str | None = None
    build_timeout_sec: PositiveFloat = 600
    os: str = "linux"
    workdir: str | None = None
    network_mode: str | None = None
    allow_internet: bool | None = None
    env: dict[str, str] = {}
    skills_dir: str | None = None
    mcp_servers: list[Any] = []
    healthcheck: HealthCheckTable | None = None
    cpus: float | None = None
    memory_mb: int | None = None
    storage_mb: int | None = None
    gpus: int = 0
    tpu: Any = None

    @model_validator(mode="before")
    @classmethod
    def _old_spellings(cls, table: Any) -> Any:
        for key in ("memory", "storage") if isinstance(table, dict) else ():
            if key in table:
                if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG])I?B?", str(table[key]).strip().upper())):
                    raise ValueError(f"{key}: {table[key]!r} is not a size such as 2G")
                table = {f"{key}_mb": int(float(size[1]) * _MEGABYTES[size[2]])} | table
        return table


class AgentTable(_Table, frozen=True):
    timeout_sec: PositiveFloat | None = None
    user: str | None = None
    network_mode: str | None = None


class CollectTable(_Table, frozen=True):
    command: str
    service: str = "main"
    timeout_sec: PositiveFloat = 60
    user: str | None = None


class VerifierTable(AgentTable, frozen=True):
    env: dict[str, str] = {}
    environment_mode: Literal["shared", "separate"] | None = None
    environment: EnvironmentTable | None = None
    collect: list[CollectTable] = []


class SolutionTable(_Table, frozen=True):
    env: dict[str, str] = {}


class ArtifactTable(_Table, frozen=True):
    source: str
    exclude: list[str] = []
    service: str = "main"

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, artifact: Any) -> Any:
        return {"source": artifact} if isinstance(artifact, str) else artifact


class StepTable(_Table, frozen=True):
    name: str
    agent: AgentTable = AgentTable()
    verifier: VerifierTable = VerifierTable()
    min_reward: float | dict[str, float] | None = None
    healthcheck: HealthCheckTable | None = None
    artifacts: list[ArtifactTable] = []

    @field_validator("name")
    @classmethod
    def _a_folders_name(cls, name: str) -> str:
        if "/" in name or name in ("", ".", ".."):
            raise ValueError(f"{name!r} is not the name of a folder in steps/")
        return name


class TaskTable(_Table, frozen=True):
    metadata: dict[str, Any] = {}
    environment: EnvironmentTable = EnvironmentTable()
    agent: AgentTable = AgentTable()
    verifier: VerifierTable = VerifierTable()
    solution: SolutionTable = SolutionTable()
    artifacts: list[ArtifactTable] = []
    steps: list[StepTable] = []
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"

    @property
    def asks_for_network(self) -> bool:
        """Harbor's default is an open network too, which says nothing of what a task needs."""
        phases = (phase for one in (self, *self.steps) for phase in (one.agent, one.verifier))  # type: ignore[attr-defined]
        modes = {self.environment.network_mode, *(phase.network_mode for phase in phases)}
        return bool(self.environment.allow_internet or modes & {"public", "allowlist"})


def read_task(folder: Path) -> TaskTable:
    file = folder / TASK_FILE
    try:
        return TaskTable.model_validate(tomllib.loads(_text(file)))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{file}: not valid TOML ({error})") from None
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        raise UsageError(f"{file}: {'.'.join(map(str, problem['loc']))}: {message}") from None


def read_instruction(folder: Path) -> str:
    """Without the leading comments by which a benchmark marks its text."""
    return re.sub(r"(?i)\A(?:[ \t]*(?:#|<!--).*canary.*\n\s*)+", "", _text(folder / "instruction.md"))


def step_folders(folder: Path, table: TaskTable) -> list[Path]:
    return [folder / "steps" / step.name for step in table.steps] or [folder]


def unsupported(folder: Path, table: TaskTable) -> Iterator[str]:
    parts: list[TaskTable | StepTable] = [table, *table.steps]
    contexts = [folder / "environment", *(one / "tests" for one in {folder, *step_folders(folder, table)})]
    services = {one.service for part in parts for one in part.artifacts}
    services |= {one.service for part in parts for one in part.verifier.collect}
    if any((context / name).exists() for context in contexts for name in _COMPOSE_FILES) or services - {"main"}:
        yield "Docker Compose"
    environments = [table.environment, *filter(None, (part.verifier.environment for part in parts))]
    if any(one.os.lower() != "linux" for one in environments):
        yield "a system other than Linux"
    if any(one.gpus or one.tpu for one in environments):
        yield "GPUs or TPUs"
    if table.environment.mcp_servers:
        yield "MCP servers"


def task_digest(folder: Path, table: TaskTable) -> str:
    """Of what decides a reward: the settings, the instructions and the tests."""
    places = dict.fromkeys([folder, *step_folders(folder, table)])
    files = [folder / TASK_FILE]
    files += [file for one in places for file in (one / "instruction.md", *sorted((one / "tests").rglob("*")))]
    digest = hashlib.sha256()
    for file in files:
        if file.is_file() and "__pycache__" not in file.parts:
            digest.update(f"{file.relative_to(folder)}\0".encode(errors="replace") + file.read_bytes())
    return digest.hexdigest()[:16]


def plain_metadata(value: Any) -> JsonValue:
    """TOML has dates, infinities and NaN, which JSON has not."""
    if isinstance(value, dict):
        return {key: plain_metadata(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain_metadata(item) for item in value]
    return value if isinstance(value, str | int) or (isinstance(value, float) and value - value == 0) else str(value)


def _text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{file}: not text in UTF-8") from None
