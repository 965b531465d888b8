"""The `agent` section."""

from typing import Literal, Self

from pydantic import PositiveFloat, model_validator

from rollmesh.config.section import CommandLine, Entry, ProjectPath, Section, Variables


class AgentConfig(Section):
    """The program that is trained. Give `entry`, `command` or `harness`."""

    entry: Entry | None = None
    """A Python function, or a class with `run`, as `module:name` or `file.py:name`. It takes the task or nothing."""
    command: CommandLine | None = None
    """A program and its arguments, run with no shell in the project's folder or the workspace. It prints its output."""
    harness: Literal["claude-code", "codex", "mini-swe-agent", "terminal"] | None = None
    """A coding agent on PATH, or Rollmesh's own `terminal`. It gets a workspace, and the task's `instruction`."""
    image: str | None = None
    """With `runner.kind: kubernetes`, the image that holds the agent. `entry` or `command` runs in its WORKDIR.

    With a workspace, the pod runs the workspace's image, and gets this image's /opt/agent.
    """
    job_template: ProjectPath | None = None
    """With `runner.kind: kubernetes`, a Jinja template of the agent's Job, which may give its image and command."""
    python: str | None = None
    """The Python that runs `entry`, if the agent's libraries are in another environment. It needs no Rollmesh."""
    env: Variables = {}
    """More environment variables. Each is a Jinja template over `task`; a value that is not a string becomes JSON."""
    timeout: PositiveFloat = 300
    """Seconds after which all the agent's processes are ended. Time spent waiting for the mesh does not count."""
    on_failure: Literal["worst", "exclude"] | float = "worst"
    """What the agent's failure is worth: the lower of 0 and the lowest reward beside it, no score, or this number."""
    warm_start: bool = True
    """Import the third-party libraries of `entry` once, and fork each rollout from there."""

    @model_validator(mode="after")
    def _one_way_to_start(self) -> Self:
        ways = sum(map(bool, (self.entry, self.command, self.harness)))
        if ways > 1 or not (ways or self.job_template):
            raise ValueError("give exactly one of `entry`, `command` and `harness`")
        return self

    def __str__(self) -> str:
        return self.harness or self.entry or " ".join(self.command or []) or str(self.job_template)
