"""Calls a Python agent, and writes what came of it as JSON: `{"output": ...}` or `{"error": "..."}`."""

import asyncio
import atexit
import dataclasses
import inspect
import json
import os
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NoReturn

from rollmesh.entry import load_entry


def run(entry: str, task_file: str, load_only: bool, result: int, project: str) -> NoReturn:
    """Be the agent's process from here on."""
    sys.argv = [entry]
    _reseed()
    status, answer = 0, "{}"
    try:
        output = _call(load_entry(entry, Path(project)), json.loads(Path(task_file).read_bytes()), load_only)
        answer = json.dumps({"output": output}, default=_plain, ensure_ascii=False, separators=(",", ":"))
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
    except BaseException as error:
        traceback.print_exc()
        status, answer = 1, json.dumps({"error": _describe(error, project)})
    # Python spells half of a surrogate pair as JSON does.
    with open(result, "w", encoding="utf-8", errors="backslashreplace") as stream:
        stream.write(answer)
    _exit(status)


def _reseed() -> None:
    """Python's own generator is reseeded by the fork. These are not."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()


def _call(agent: Any, task: dict[str, Any], load_only: bool) -> Any:
    if inspect.isclass(agent):
        arguments = _arguments(agent, task)
        if not callable(getattr(agent, "run", None)):
            raise TypeError(f"the class {agent.__name__} has no method `run`")
        if load_only:
            return None
        agent = agent(*arguments)
    function = agent if inspect.isroutine(agent) or not hasattr(agent, "run") else agent.run
    arguments = _arguments(function, task)
    if load_only:
        return None
    output = function(*arguments)
    return asyncio.run(_wait(output)) if inspect.isawaitable(output) else output


def _arguments(function: Callable[..., Any], task: dict[str, Any]) -> tuple[Any, ...]:
    """A function gets the task if it can take it. A class's constructor gets it only if it needs it."""
    signature = inspect.signature(function)
    for arguments in [(), (task,)] if inspect.isclass(function) else [(task,), ()]:
        try:
            signature.bind(*arguments)
        except TypeError:
            continue
        return arguments
    raise TypeError(f"an agent takes the task or nothing, but this one takes {signature}")


async def _wait(output: Awaitable[Any]) -> Any:
    return await output


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    for method in ("model_dump", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    return str(value)


def _describe(error: BaseException, project: str) -> str:
    """The exception, and the line of the project's own code that it came from."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename.startswith(project + os.sep)]
    own = [frame for frame in own if "site-packages" not in frame.filename and frame.filename != __file__]
    place = f" ({os.path.relpath(own[-1].filename, project)} line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}"[:1500] + place


def _exit(status: int) -> NoReturn:
    """End as Python would, so that exporters flush, but without tearing down every inherited module."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
