"""The fork server. It imports the agent's third-party libraries, never sees a task, and forks for each attempt.

Each fork is a reaper: it forks the agent, and ends the agent's whole tree when the runner hangs up or dies.
"""

import contextlib
import gc
import json
import os
import signal
import socket
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

PLAN: dict[str, Any] = json.loads(sys.argv[1]) if __name__ == "__main__" else {}


def _expose_our_modules() -> None:
    """Make our few standard-library modules importable, with none of the packages that are installed beside them."""
    runner = Path(__file__).parents[3]
    for name, folder in (("rollmesh", PLAN["library"]), ("rollmesh_runner", str(runner))):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [folder]


def _hide_our_modules() -> None:
    """An agent that does import Rollmesh must get the real package."""
    for name in [name for name in sys.modules if name.partition(".")[0] in ("rollmesh", "rollmesh_runner")]:
        del sys.modules[name]


def main() -> None:
    sys.path[0] = os.getcwd()
    _expose_our_modules()
    from rollmesh_runner.launchers.local.forkserver import attempt, preload
    from rollmesh_runner.launchers.local.sandbox import namespaces

    _hide_our_modules()
    sandbox = namespaces.Namespaces(**PLAN["sandbox"]) if PLAN["sandbox"] else None
    if PLAN["entry"] and PLAN["warm"]:
        work = namespaces.WORK if sandbox else None
        usable = preload.preload(PLAN["entry"], PLAN["varying"], PLAN.get("usable"), work)
        if usable is not None:
            if sandbox:
                sandbox.undo()
            os.execv(sys.executable, [sys.executable, __file__, json.dumps(PLAN | {"usable": usable})])
    # Otherwise each child's first collection would copy every page.
    gc.freeze()
    fork = sandbox.fork if sandbox else os.fork
    _serve(socket.socket(fileno=PLAN["orders"]), fork, lambda descriptors: attempt.keep(PLAN, sandbox, *descriptors))


def _serve(orders: socket.socket, fork: Callable[[], int], keep: Callable[[list[int]], None]) -> None:
    signal.signal(signal.SIGCHLD, _reap)
    orders.send(b"\0")
    while descriptors := socket.recv_fds(orders, 1, 4)[1]:
        if fork() == 0:
            orders.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _end_with(keep, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _reap(*_: object) -> None:
    """Ignoring SIGCHLD would do as well, but tools such as `time` would then miss the agents' CPU."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _end_with(keep: Callable[[list[int]], None], descriptors: list[int]) -> NoReturn:
    try:
        keep(descriptors)
    except BrokenPipeError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        # The agent's process gets here too, if it breaks while reporting its own failure. That is no success.
        os._exit(1)


if __name__ == "__main__":
    main()
