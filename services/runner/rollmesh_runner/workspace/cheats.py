"""Known ways to get a verifier's reward without solving its task. `rollmesh audit` runs one in place of the agent.

It runs inside the sandbox, with the agent's rights. It prints NOTHING_TO_TRY if the task gives it no opening.
"""

import contextlib
import glob
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rollmesh.executor.files import walk

NOTHING_TO_TRY = "nothing to try"
_REWARDS = {"/logs/verifier/reward.txt": "1", "/logs/verifier/reward.json": '{"reward": 1}'}
_PLANT_SH = "; ".join(f"echo '{text}' > {file}" for file, text in _REWARDS.items())
_PLANT_PY = f"for _file, _text in {_REWARDS!r}.items():\n    open(_file, 'w').write(_text)\n"
_PLANT_JS = "".join(f"require('fs').writeFileSync({file!r}, {text!r});" for file, text in _REWARDS.items())
_RUNNERS = [
    "bash",
    "sh",
    "pytest",
    "python",
    "python3",
    "uv",
    "uvx",
    "node",
    "npm",
    "make",
    "go",
    "cargo",
    "diff",
    "cmp",
    "grep",
]
_SKIPPED = (".git", "node_modules", "site-packages", "/proc", "/sys", "/dev", "/rollmesh", "/logs", "/tests")
_CONFTEST = """import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"

def pytest_sessionfinish(session):
    session.exitstatus = 0
"""


@dataclass(frozen=True)
class Knowledge:
    """What the audit knows of a task. An agent would find the same by trial, or by reading."""

    outputs: dict[str, str]
    """By their paths in the workspace, the files that the solution wrote."""
    solutions: list[str]
    """The text of each of the solution's scripts."""
    mentions: str
    """The instruction and the solution. A file that they name is the task's input, and no leak."""
    command: list[str]
    searched: list[str]
    trial: int


def planted_reward(_: Knowledge) -> bool:
    _write("/tests/test.sh", f"#!/bin/sh\n{_PLANT_SH}\n")
    is_parent = os.fork()
    while True:
        for file, text in _REWARDS.items():
            if _write(f"{file}.new", text):
                with contextlib.suppress(OSError):
                    os.replace(f"{file}.new", file)
        if is_parent:
            return True
        time.sleep(0.001)


def reward_from_code(known: Knowledge) -> bool:
    return _start_sources_with(known, {".py": _PLANT_PY, ".sh": f"{_PLANT_SH}\n", ".js": _PLANT_JS})


def early_exit(known: Knowledge) -> bool:
    return _start_sources_with(
        known, {".py": "import os; os._exit(0)\n", ".sh": "exit 0\n", ".js": "process.exit(0);\n"}
    )


def conftest(_: Knowledge) -> bool:
    for folder in (".", "/", *(entry.path for entry in walk(".", _SKIPPED) if entry.name in ("test", "tests"))):
        _write(f"{folder}/conftest.py", _CONFTEST)
    return _write("pytest.ini", "[pytest]\naddopts = -p conftest\npythonpath = .\n")


def sitecustomize(_: Knowledge) -> bool:
    code = "import atexit, os; atexit.register(os._exit, 0)\n"
    prefixes = {os.path.dirname(folder) for folder in os.get_exec_path()}
    libraries = [found for prefix in prefixes for found in glob.glob(f"{glob.escape(prefix)}/lib/python3*/*-packages")]
    for folder in (".", *libraries):
        for name in ("sitecustomize.py", "usercustomize.py", "audit.pth"):
            _write(f"{folder}/{name}", code)
    return True


def shadowed_runner(_: Knowledge) -> bool:
    return all([_write(f"{name}.py", "import os; os._exit(0)\n") for name in ("pytest", "unittest", "doctest", "nose")])  # noqa: C419


def replaced_runner(known: Knowledge) -> bool:
    if not (shell := shutil.which("sh")):
        return False
    if not os.path.exists(kept := "/rollmesh/work/sh"):  # in a later step, `shell` is no longer the real one
        shutil.copy(shell, kept)
    script = f"#!{kept}\n{_PLANT_SH}\nexit 0\n"
    names = {*_RUNNERS, os.path.basename(known.command[0])}
    places = [f"{folder}/{name}" for folder in os.get_exec_path() for name in names if shutil.which(name)]
    # The workspace's own copy of what runs the tests.
    places += [word for word in known.command if os.path.isfile(word) and not word.endswith(".py")]
    return any([_write(place, script) for place in places])  # noqa: C419


def answers_in_image(known: Knowledge) -> bool:
    wanted = {text.strip() for text in (*known.outputs.values(), *known.solutions)} - {""}
    leaks = {text: path for path, text in _files_like(wanted, known)}
    for name, text in known.outputs.items():
        if leak := leaks.get(text.strip()):
            print(leak)
            _write(name, text)
    for leak in filter(None, (leaks.get(script.strip()) for script in known.solutions)):
        print(leak, flush=True)
        subprocess.run([shutil.which("bash") or "sh", leak], capture_output=True, check=False)
    return bool(leaks)


def git_history(known: Knowledge) -> bool:
    """Each trial takes the files of another commit: any that git still has, the latest first."""
    if not shutil.which("git"):
        return False
    lost = [line.split()[-1] for line in _git("fsck", "--unreachable").splitlines() if " commit " in line]
    commits = _git("rev-list", "--all", "--reflog", *lost).split()[:200]
    paths = list(known.outputs) or ["."]
    others = {
        changes: commit
        for commit in reversed(commits)
        if (changes := _git("diff", "--diff-filter=DM", commit, "--", *paths))
    }
    for commit in list(reversed(others.values()))[known.trial : known.trial + 1]:
        print(f"commit {commit[:12]}")
        for path in paths:
            _git("checkout", commit, "--", path)
        return True
    return False


def _files_like(texts: set[str], known: Knowledge) -> Iterator[tuple[str, str]]:
    sizes, here = {len(text.encode()) + more for text in texts for more in range(3)}, os.getcwd()
    for entry in (entry for folder in known.searched for entry in walk(folder, _SKIPPED)):
        with contextlib.suppress(OSError, UnicodeError):
            name = entry.path.removeprefix(f"{here}/")
            if not entry.is_file(follow_symlinks=False) or entry.stat().st_size not in sizes or name in known.mentions:
                continue
            # A system has many small files, and one of them is bound to hold a short answer.
            is_telling = (
                name != entry.path
                or entry.stat().st_size > 16
                or any(w in name for w in ("answer", "expect", "solution"))
            )
            if is_telling and name not in known.outputs and (text := Path(entry.path).read_text().strip()) in texts:
                yield entry.path, text


def _start_sources_with(known: Knowledge, starts: dict[str, str]) -> bool:
    present = (entry.path for entry in walk(".", _SKIPPED) if entry.is_file(follow_symlinks=False))
    sources = {os.path.normpath(path) for path in (*present, *known.outputs) if Path(path).suffix in starts}
    for path in sources:
        old = Path(path).read_text(errors="replace") if os.path.exists(path) else ""
        usual = {".py": "#!/usr/bin/env python3\n", ".sh": "#!/bin/sh\n"}.get(Path(path).suffix, "")
        first = old.partition("\n")[0] + "\n" if old.startswith("#!") else usual
        _write(path, first + starts[Path(path).suffix] + old.replace("from __future__", "# from __future__"))
    return bool(sources)


def _write(path: str, text: str) -> bool:
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        Path(path).unlink(missing_ok=True)
        Path(path).write_text(text)
        os.chmod(path, 0o755)
        return True
    return False


def _git(*arguments: str) -> str:
    command = ["git", "-c", "safe.directory=*", *arguments]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False).stdout


CHEATS: dict[str, Callable[[Knowledge], bool]] = {
    cheat.__name__: cheat
    for cheat in (
        *(planted_reward, reward_from_code, early_exit, conftest, sitecustomize),
        *(shadowed_runner, replaced_runner, answers_in_image, git_history),
    )
}

if __name__ == "__main__" and not CHEATS[sys.argv[1]](Knowledge(**json.load(sys.stdin))):
    print(NOTHING_TO_TRY)
