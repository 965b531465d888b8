"""The `workspace` and `verifier` sections. A key that is left out takes a Harbor task's value, or else its default."""

import posixpath
from typing import Literal

from pydantic import PositiveFloat, field_validator

from rollmesh.config.section import CommandLine, Section, Variables


class WorkspaceConfig(Section):
    """A private, writable folder for each attempt, in which the agent starts."""

    files: str | None = None
    """A folder to copy in, relative to the project. It is a Jinja template over the whole `task`."""
    path: str | None = None
    """Where the workspace is in the sandbox. By default, `/workspace`."""
    image: str | None = None
    """A container image's name, as a Jinja template over `task`. By default `host`: this machine's own programs."""
    setup: CommandLine | None = None
    """A command that runs in the workspace before the agent. Its failure is never the agent's."""
    setup_timeout: PositiveFloat = 600
    """Seconds after which `setup` has failed."""

    @field_validator("path")
    @classmethod
    def _absolute(cls, path: str | None) -> str | None:
        if path is not None and not path.startswith("/"):
            raise ValueError(f"{path!r} is not an absolute path, such as /workspace")
        return path and posixpath.normpath(path)


class SolutionConfig(Section):
    """A known solution, which `rollmesh audit` runs in place of the agent."""

    files: str | None = None
    """A folder that appears at /solution, as a Jinja template over `task`. It is hidden from the agent."""
    command: CommandLine
    """What solves the task, in the workspace."""


class VerifierConfig(Section):
    """Hidden tests, which run once the agent has ended, however it ended. Their score is the part `verifier`."""

    files: str | None = None
    """A folder that appears at /tests, as a Jinja template over `task`. It is hidden from the agent."""
    command: CommandLine | None = None
    """What runs the tests, in the workspace. By default, `bash /tests/test.sh`."""
    reward: Literal["exit_status", "file"] | None = None
    """By default `exit_status`: 1 for status 0, or else 0. `file` reads /logs/verifier/reward.json or reward.txt."""
    weight: float = 1.0
    """What its score is multiplied by in the reward."""
    timeout: PositiveFloat | None = None
    """Seconds after which the tests are ended, which counts as the agent's failure. By default, 600."""
    env: Variables = {}
    """More environment variables. Each is a Jinja template over the whole `task`."""
    network: bool = False
    """Give the tests the network, even though the agent has none."""
    keep_processes: bool = False
    """Leave the agent's servers running for the tests. They can then read the tests, and write the reward."""
    fresh: bool | None = None
    """Run the tests in a clean view of the image, to which only the workspace is carried over."""
    solution: SolutionConfig | None = None
    """For `rollmesh audit`."""
