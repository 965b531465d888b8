"""The `agent` section."""

import shlex
from typing import Any, Literal, Self

import orjson
from pydantic import Field, PositiveFloat, field_validator, model_validator

from rollmesh.config.section import Entry, ProjectPath, Section


class AgentConfig(Section):
    """The program that is trained. Give `entry` or `command`."""

    entry: Entry | None = None
    """A Python function, or a class with `run`, as `module:name` or `file.py:name`. It takes the task or nothing."""
    command: list[str] | None = Field(None, min_length=1)
    """A program and its arguments, run in the project's folder with no shell. What it prints is its output."""
    image: str | None = None
    """With `runner.kind: kubernetes`, the image that holds the agent. `entry` or `command` runs in its WORKDIR."""
    job_template: ProjectPath | None = None
    """With `runner.kind: kubernetes`, a Jinja template of the agent's Job, which may give its image and command."""
    python: str | None = None
    """The Python that runs `entry`, if the agent's libraries are in another environment. It needs no Rollmesh."""
    env: dict[str, str] = {}
    """More environment variables. Each is a Jinja template over `task`; a value that is not a string becomes JSON."""
    timeout: PositiveFloat = 300
    """Seconds after which all the agent's processes are ended. Time spent waiting for the mesh does not count."""
    on_failure: Literal["worst", "exclude"] | float = "worst"
    """What the agent's failure is worth: the lower of 0 and the lowest reward beside it, no score, or this number."""
    warm_start: bool = True
    """Import the third-party libraries of `entry` once, and fork each rollout from there."""

    @field_validator("command", mode="before")
    @classmethod
    def _words(cls, command: Any) -> Any:
        if isinstance(command, str):
            return shlex.split(command)
        return [_text(word) for word in command] if isinstance(command, list) else command

    @field_validator("env", mode="before")
    @classmethod
    def _values_as_text(cls, env: Any) -> Any:
        return {name: _text(value) for name, value in env.items()} if isinstance(env, dict) else env

    @model_validator(mode="after")
    def _one_way_to_start(self) -> Self:
        if (self.entry and self.command) or not (self.entry or self.command or self.job_template):
            raise ValueError("give exactly one of `entry` and `command`")
        return self


def _text(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()
