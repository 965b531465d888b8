"""Running the hidden tests so that nothing around them can be the agent's, and reading their scores."""

import asyncio
import json
import math
import posixpath
from dataclasses import dataclass, field
from statistics import fmean

from rollmesh import limits
from rollmesh.runtime.processes import describe_exit
from rollmesh.workspaces.plan import LOGS, TESTS, VERIFIER_LOGS, Script, Verifier
from rollmesh_runner.workspace.executor_client import WorkspaceError
from rollmesh_runner.workspace.sandbox import VERIFIER_HOME, Finished, Opener, Workspace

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
    """The verifier's own sandbox could not be made, which no agent can bring about."""


async def verify(verifier: Verifier, workspace: Workspace, open_another: Opener) -> Verified:
    for script in verifier.collect:
        await workspace.run(script)
    if not verifier.keep_processes:
        await workspace.executor.ask("end_the_rest")
    if not verifier.elsewhere:
        return await _run_tests(verifier, workspace, [workspace.path])
    folder = workspace.path.removeprefix(workspace.base)
    paths = {posixpath.normpath(posixpath.join(folder, path)): left for path, left in verifier.artifacts.items()}
    paths |= {folder: ()} if verifier.carries_workspace else {}
    carried = await workspace.executor.ask("pack", base=workspace.base, paths=paths, most_bytes=limits.ARCHIVE_BYTES)
    opened = False
    try:
        async with open_another(verifier.elsewhere, for_agent=False, network=verifier.network) as clean:
            opened = True
            return await _run_elsewhere(verifier, clean, carried, list(paths))
    except WorkspaceError as error:
        if opened:
            raise
        raise NotStartedError(str(error)) from error


async def _run_elsewhere(verifier: Verifier, clean: Workspace, carried: bytes, paths: list[str]) -> Verified:
    if verifier.carries_workspace:
        await clean.clear(clean.path, mode=None)
        await clean.give(clean.path, verifier.script.user)
    account = await clean.account(verifier.script.user) if clean.users.forced else None
    await clean.executor.ask("unpack", carried, path=clean.base or "/", owner=account and account[:2])
    return await _run_tests(verifier, clean, [clean.base + path for path in paths])


async def _run_tests(verifier: Verifier, workspace: Workspace, agents_paths: list[str]) -> Verified:
    script, placed = verifier.script, workspace.placed
    if script.files or not (verifier.elsewhere and verifier.elsewhere.holds_tests):
        await workspace.supply(script, TESTS)
    await workspace.clear(VERIFIER_LOGS)
    folders = [path for path in agents_paths if path != "/"]
    await workspace.executor.ask("cut_links", folders=folders, targets=[placed(TESTS), placed(VERIFIER_LOGS)])
    env = {"ROLLMESH_TESTS": placed(TESTS), "ROLLMESH_LOGS": placed(LOGS)}
    if workspace.own_home:
        await workspace.clear(VERIFIER_HOME)
        env["HOME"] = placed(VERIFIER_HOME)
    command = Script(script.command, script.timeout, env={**env, **script.env}, user=script.user)
    finished = await workspace.run(command, network=verifier.network)
    # What the tests have started of the agent's code must not write the reward after them.
    await workspace.executor.ask("end_the_rest")
    if broke := _why_broken(finished, verifier):
        return Verified(output=finished.log, cause=broke[0], error=f"the verifier {broke[1]}")
    if verifier.reward == "exit_status":
        return Verified({"reward": float(finished.status == 0)}, finished.log)
    try:
        return Verified(await _written_scores(workspace, script), finished.log)
    except ValueError as error:
        return Verified(output=finished.log, cause="verifier_no_reward", error=f"the verifier left {error}")


def _why_broken(finished: Finished, verifier: Verifier) -> tuple[str, str] | None:
    if finished.broken_limit:
        return "verifier_killed", f"was ended, as {finished.broken_limit[1]}"
    if finished.timed_out:
        return "verifier_timeout", f"was still running after {verifier.script.timeout:g} s"
    return ("verifier_killed", describe_exit(finished.status)) if finished.status < 0 else None


def _reward_files(script: Script) -> list[str]:
    """reward.json comes first, unless the tests name only the other: then it is the code under test that wrote it."""
    files = (file for folder in script.files for file in folder.rglob("*") if file.suffix in (".sh", ".py"))
    text = "".join([*script.command, *(file.read_text(errors="replace") for file in files if file.is_file())])
    return (
        ["reward.txt", "reward.json"]
        if "reward.txt" in text and "reward.json" not in text
        else ["reward.json", "reward.txt"]
    )


async def _written_scores(workspace: Workspace, script: Script) -> dict[str, float]:
    for name in await asyncio.to_thread(_reward_files, script):
        if (content := await workspace.read(f"{VERIFIER_LOGS}/{name}", _REWARD_BYTES, unless_locked=True)) is not None:
            try:
                return read_scores(content, name)
            except (ValueError, TypeError, OverflowError, RecursionError):
                wanted = "one finite number" if name == "reward.txt" else "an object of finite numbers"
                raise ValueError(
                    f"{content.decode(errors='replace')!r:.100} in {name}, which is not {wanted}"
                ) from None
    raise ValueError(f"no plain, writable reward.json or reward.txt in {VERIFIER_LOGS}")


def read_scores(content: bytes, name: str) -> dict[str, float]:
    """With no `reward` among them, their mean is it."""
    written = json.loads(content) if name == "reward.json" else float(content)
    scores = written if isinstance(written, dict) else {"reward": written}
    if not 0 < len(scores) <= _MOST_SCORES or not all(math.fabs(score) <= limits.REWARD for score in scores.values()):
        raise ValueError(name)
    scores = {key[:100].encode(errors="replace").decode(): float(score) for key, score in scores.items()}
    return {"reward": fmean(scores.values())} | scores
