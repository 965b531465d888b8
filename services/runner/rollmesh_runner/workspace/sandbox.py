"""A sandbox that lives for a whole attempt, with a way to run a command in it and to copy files in and out."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from rollmesh import limits
from rollmesh.workspaces.plan import AGENT_LOGS, ARTIFACTS, LOGS, SOLUTION, TESTS, VERIFIER_LOGS, Script, Surroundings
from rollmesh_runner.workspace import archives
from rollmesh_runner.workspace.executor_client import ExecutorClient, WorkspaceError

WORK, ATTEMPT_FILES, VERIFIER_HOME = "/rollmesh/work", "/rollmesh/attempt", "/rollmesh/verifier"
FIXED_FOLDERS = (TESTS, SOLUTION, LOGS, VERIFIER_LOGS, AGENT_LOGS, ARTIFACTS, WORK, ATTEMPT_FILES, VERIFIER_HOME)
"""Every sandbox has these, each as a mount, which can't be swapped for a link."""
_FIXED_PATHS = re.compile(rf"(?<![\w./-])(?=(?:{TESTS}|{SOLUTION}|{LOGS}|/rollmesh)(?![\w.-]))")


class AgentPrograms(Protocol):
    """How a launcher starts, inside a sandbox, what is not the image's."""

    def command(self, words: Sequence[str]) -> list[str]:
        """`agent.command`, or a harness."""

    def python(self, script: str, entry: str) -> list[str]:
        """A script of ours under the agent's Python, given the entry and the folder to import that from."""

    def module(self, name: str) -> list[str]:
        """A module of ours that needs only the standard library."""


@dataclass(frozen=True)
class Finished:
    status: int
    timed_out: bool
    not_started: str
    """Why the program never began, if it did not."""
    broken_limit: tuple[str, str] | None
    """The cause and its sentence, if all that ran in the sandbox was ended for passing a limit."""
    log: str
    printed: str
    returned: str
    cut_short: list[str]
    """Which of those three lost their middles."""

    @property
    def went_well(self) -> bool:
        return not (self.status or self.timed_out or self.broken_limit)


@dataclass(frozen=True)
class Users:
    default: str | None = None
    """Who runs a command that names no user. None if there is only one user to be."""
    forced: bool = False
    """Whether the default also runs the commands that name another."""
    forbidden_id: int | None = None


@dataclass
class Workspace:
    executor: ExecutorClient
    path: str
    env: Mapping[str, str]
    programs: AgentPrograms
    agent_env: Mapping[str, str] = field(default_factory=dict)
    """What tells an agent where its sidecar is."""
    users: Users = Users()
    own_home: bool = False
    """Whether HOME is a folder of the sandbox's making, and not one of the image's."""
    has_files: bool = False
    """Whether the launcher has put `Surroundings.files` in place already."""
    entrypoint: Sequence[str] = ()
    left_out: Collection[Path] = ()
    """What no folder that is copied in for the agent may bring along."""
    base: str = ""
    """With no sandbox, the folder under which /tests and the like really are."""
    writable: Sequence[str] = ("/",)
    """The folders in which a command can leave something."""
    flush_spans: Callable[[], Awaitable[None]] | None = None
    _accounts: dict[str, tuple[int, int, str]] = field(default_factory=dict)

    def placed(self, text: str) -> str:
        return _FIXED_PATHS.sub(lambda _: self.base, text) if self.base else text

    async def run(
        self,
        script: Script,
        *,
        stdin: bytes = b"",
        limit: Callable[[], Awaitable[None]] | None = None,
        network: bool = False,
        background: bool = False,
        sweeps: bool = False,
        printed_bytes: int = 0,
        returned_bytes: int = 0,
    ) -> Finished:
        """In the workspace. With `limit`, that says when the time is up, and not the script.

        With `sweeps`, all that it has left running is ended the moment that it ends.
        """
        account = await self.account(script.user)
        home = self.placed(WORK) if self.own_home or not account else account[2]
        order = {
            "command": [self.placed(word) for word in script.command],
            "env": {"HOME": home, **self.env, **script.env},
            "folder": self.path,
            "user": account and account[:2],
            "seconds": None if limit else script.timeout,
            "network": network,
            "background": background,
            "sweeps": sweeps,
            "log_bytes": limits.LOG_BYTES,
            "printed_bytes": printed_bytes,
            "returned_bytes": returned_bytes,
        }
        return Finished(**await self.executor.run(order, stdin, limit))

    async def account(self, user: str | None) -> tuple[int, int, str] | None:
        """Each is looked up once, so that the agent can't change who a later command is."""
        if self.users.default is None:
            return None
        name = user if user and not self.users.forced else self.users.default
        if name not in self._accounts:
            uid, gid, home = await self.executor.ask("find_user", spec=name)
            if self.users.forbidden_id in (uid, gid):
                raise WorkspaceError(f"the user {name} has the ID {self.users.forbidden_id}, which is the sidecar's")
            self._accounts[name] = uid, gid, home
        return self._accounts[name]

    async def copy_in(self, folder: Path, user: str | None) -> None:
        """Into the workspace."""
        await self.unpack(await asyncio.to_thread(archives.of_folder, folder, self.left_out), self.path, user)

    async def supply(self, script: Script, path: str) -> None:
        """Have a folder hold a script's files, and nothing else."""
        await self.clear(path)
        for folder in script.files:
            await self.unpack(await asyncio.to_thread(archives.of_folder, folder, as_scripts=True), path, script.user)

    async def unpack(self, archive: bytes, path: str, user: str | None) -> None:
        account = await self.account(user)
        await self.executor.ask("unpack", archive, path=self.placed(path), owner=account and account[:2])

    async def give(self, folder: str, user: str | None, only_if_empty: bool = False) -> None:
        """Make sure of a folder that the user may write to."""
        await self.executor.ask("make_folder", path=self.placed(folder))
        if account := await self.account(user):
            how: dict[str, Any] = {"with_contents": False, "only_if_empty": only_if_empty}
            await self.executor.ask("give", folder=self.placed(folder), owner=account[:2], **how)

    async def clear(self, path: str, mode: int | None = 0o777) -> None:
        await self.executor.ask("clear", folder=self.placed(path), mode=mode)

    async def read(self, path: str, most_bytes: int, unless_locked: bool = False) -> bytes | None:
        """None unless it is a plain file."""
        content: bytes | None = await self.executor.ask(
            "read", path=self.placed(path), most_bytes=most_bytes, unless_locked=unless_locked
        )
        return content

    async def has_program(self, name: str, env: Mapping[str, str]) -> bool:
        path: Any = {**self.env, **env}.get("PATH")
        return bool(await self.executor.ask("which", name=name, path=path))


class Opener(Protocol):
    def __call__(
        self, surroundings: Surroundings, for_agent: bool, network: bool = False
    ) -> AbstractAsyncContextManager[Workspace]:
        """`network` says whether a command in it will ask for the network. When the block ends, all of it is gone."""
