"""Running the hidden tests so that nothing around them can be the agent's, and reading their scores."""

import asyncio
import json
import math
import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from rollmesh import limits
from rollmesh.runtime.processes import describe_exit
from rollmesh.workspaces.plan import LOGS, TESTS, VERIFIER_LOGS, Script, Verifier
from rollmesh_runner.workspace.executor_client import WorkspaceError
from rollmesh_runner.workspace.sandbox import VERIFIER_HOME, Finished, Opener, Workspace

FOLDER_VARIABLES = {"ROLLMESH_TESTS": TESTS, "ROLLMESH_LOGS": LOGS}
_REWARD_BYTES = 64 << 10
_MOST_SCORES = 100


@dataclass(frozen=True)
class Verified:
    scores: dict[str, float] = field(default_factory=dict)
    """With `reward` among them, unless the verifier broke."""
    output: str = ""
    cause: str = ""
    error: str = ""


class NotStartedError(Exception):
    """The verifier's own sandbox could not be made, or lacks its program. No agent can bring that about."""


async def verify(verifier: Verifier, workspace: Workspace, open_another: Opener) -> Verified:
    for script in verifier.collect:
        await workspace.run(script)
    if not verifier.keep_processes:
        await workspace.executor.ask("end_the_rest")
    if not verifier.elsewhere:
        return await _run_tests(verifier, workspace)
    folder = workspace.path.removeprefix(workspace.base)
    paths = {posixpath.normpath(posixpath.join(folder, path)): left for path, left in verifier.artifacts.items()}
    paths |= {folder: ()} if verifier.carries_workspace else {}
    carried = await workspace.executor.ask("pack", base=workspace.base, paths=paths, most_bytes=limits.ARCHIVE_BYTES)
    opened = False
    try:
        async with open_another(verifier.elsewhere, for_agent=False, network=verifier.network) as clean:
            opened = True
            return await _run_elsewhere(verifier, clean, carried)
    except WorkspaceError as error:
        if opened:
            raise
        raise NotStartedError(str(error)) from error


async def _run_elsewhere(verifier: Verifier, clean: Workspace, carried: bytes) -> Verified:
    if missing := await missing_program(verifier, clean):
        raise NotStartedError(missing)
    if verifier.carries_workspace:
        await clean.clear(clean.path, mode=None)
        await clean.give(clean.path, verifier.script.user)
    account = await clean.account(verifier.script.user) if clean.users.forced else None
    await clean.executor.ask("unpack", carried, path=clean.base or "/", owner=account and account[:2])
    return await _run_tests(verifier, clean)


async def _run_tests(verifier: Verifier, workspace: Workspace) -> Verified:
    script, placed = verifier.script, workspace.placed
    if script.files or not (verifier.elsewhere and verifier.elsewhere.holds_tests):
        await workspace.supply(script, TESTS)
    # Tests that run the agent's code as another user thereby keep it from the reward.
    await workspace.clear(VERIFIER_LOGS, 0o755)
    await workspace.give(VERIFIER_LOGS, script.user)
    await workspace.executor.ask(
        "cut_links", folders=workspace.writable, targets=[placed(TESTS), placed(VERIFIER_LOGS)]
    )
    env = {name: placed(folder) for name, folder in FOLDER_VARIABLES.items()}
    if workspace.own_home:
        await workspace.clear(VERIFIER_HOME)
        env["HOME"] = placed(VERIFIER_HOME)
    command = Script(script.command, script.timeout, env={**env, **script.env}, user=script.user)
    # What the tests have started of the agent's code must not write the reward after them.
    finished = await workspace.run(command, network=verifier.network, sweeps=True)
    if broke := _why_broken(finished, verifier):
        return Verified(output=finished.log, cause=broke[0], error=f"the verifier {broke[1]}")
    if verifier.reward == "exit_status":
        return Verified({"reward": float(finished.status == 0)}, finished.log)
    try:
        return Verified(await _written_scores(workspace, script), finished.log)
    except ValueError as error:
        return Verified(output=finished.log, cause="verifier_no_reward", error=f"the verifier left {error}")


async def missing_program(verifier: Verifier, workspace: Workspace) -> str | None:
    """Ask before the agent has had the sandbox, since afterwards what is missing may be its doing."""
    script, program = verifier.script, verifier.script.command[0]
    own = (folder / program.removeprefix(f"{TESTS}/") for folder in reversed(script.files))
    if program.startswith(f"{TESTS}/") and (file := next(filter(Path.is_file, own), None)):
        named = re.match(r"\ufeff?#! ?(?:/usr/bin/env +)?([^-\s]\S*)", file.read_text(errors="replace"))
        program = named[1] if named else "bash" if file.suffix == ".sh" else ""
    may_come_later = "/" in program and (program[0] != "/" or program.startswith(f"{workspace.path}/"))
    if not program or may_come_later or await workspace.has_program(program, script.env):
        return None
    return f"the verifier needs {program!r}, which its sandbox does not have as a program"


def _why_broken(finished: Finished, verifier: Verifier) -> tuple[str, str] | None:
    if finished.broken_limit:
        return "verifier_killed", f"was ended, as {finished.broken_limit[1]}"
    if finished.timed_out:
        return "verifier_timeout", f"was still running after {verifier.script.timeout:g} s"
    return ("verifier_killed", describe_exit(finished.status)) if finished.status < 0 else None


def _reward_files(script: Script) -> list[str]:
    """If the tests name only one of the two, the other can only be from the code under test."""
    files = (file for folder in script.files for file in folder.rglob("*") if file.suffix in (".sh", ".py"))
    text = "".join([*script.command, *(file.read_text(errors="replace") for file in files if file.is_file())])
    # Harbor's rewardkit writes reward.json for the tests that call it.
    signs = {"reward.json": ("reward.json", "rewardkit"), "reward.txt": ("reward.txt",)}
    return [name for name, words in signs.items() if any(word in text for word in words)] or list(signs)


async def _written_scores(workspace: Workspace, script: Script) -> dict[str, float]:
    names = await asyncio.to_thread(_reward_files, script)
    for name in names:
        if (content := await workspace.read(f"{VERIFIER_LOGS}/{name}", _REWARD_BYTES, unless_locked=True)) is not None:
            try:
                return read_scores(content, name)
            except (ValueError, TypeError, OverflowError, RecursionError):
                wanted = "one finite number" if name == "reward.txt" else "an object of finite numbers"
                raise ValueError(
                    f"{content.decode(errors='replace')!r:.100} in {name}, which is not {wanted}"
                ) from None
    raise ValueError(f"no plain, writable {' or '.join(names)} in {VERIFIER_LOGS}")


def read_scores(content: bytes, name: str) -> dict[str, float]:
    """With no `reward` among them, their mean is it."""
    written = json.loads(content) if name == "reward.json" else float(content)
    scores = written if isinstance(written, dict) else {"reward": written}
    if not 0 < len(scores) <= _MOST_SCORES or not all(math.fabs(score) <= limits.REWARD for score in scores.values()):
        raise ValueError(name)
    scores = {key[:100].encode(errors="replace").decode(): float(score) for key, score in scores.items()}
    return {"reward": fmean(scores.values())} | scores
