"""One attempt's two processes: the reaper, and the agent that it forks."""

import _thread
import contextlib
import json
import os
import signal
import socket
import time
from typing import Any

from rollmesh.runtime import reaper
from rollmesh.runtime.process_tree import LimitWatch, TreeLimits
from rollmesh_runner.launchers.local.forkserver import python_agent
from rollmesh_runner.launchers.local.sandbox import forwarder
from rollmesh_runner.launchers.local.sandbox.namespaces import TASK_FILE, Namespaces

_CONFINED = b"\0"


def keep(plan: dict[str, Any], sandbox: Namespaces | None, control: int, *outputs: int) -> None:
    """Start the agent, wait until it or the runner is gone, and end what is left.

    The runner is told when to start the clock, and then the exit status, the limit that the agent has passed, or
    why there could be no sandbox.
    """
    limits = TreeLimits(*plan["limits"])
    with open(control, "rb", closefd=False) as stream:
        order = json.loads(stream.readline() or "null")
    if order is None:
        return
    os.write(control, b"\n")
    try:
        agent = _fork_confined(sandbox, order, plan["ports"], limits) if sandbox else reaper.fork_watched()
    except OSError as error:
        os.write(control, f"{json.dumps(str(error))}\n".encode())
        return
    if agent == 0:
        os.close(control)
        if sandbox:
            limits.hold_this_process()
        _be_the_agent(plan, order, *outputs)
    ending = _watch_namespace(agent, control, limits) if sandbox else reaper.watch(agent, control)
    os.write(control, f"{json.dumps(ending)}\n".encode())


def _be_the_agent(plan: dict[str, Any], order: dict[str, Any], stdout: int, stderr: int, result: int) -> None:
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    os.close(stdout)
    os.close(stderr)
    os.set_inheritable(result, False)
    os.environ.update(order["env"])
    if plan["command"]:
        reaper.become(plan["command"])
    python_agent.run(plan["entry"], order["env"]["ROLLMESH_TASK_FILE"], order["load_only"], result, os.getcwd())


def _fork_confined(sandbox: Namespaces, order: dict[str, Any], ports: list[int], limits: TreeLimits) -> int:
    """Fork as `os.fork` does. It returns, on either side, only once the child is confined."""
    proc = sandbox.furnish()
    limits.hold_this_namespace(proc)
    with open(TASK_FILE, "wb") as task_file:
        task_file.write(order["task"].encode())
    # The first process of a PID namespace gets only the signals that it handles, so now its agent can send it none.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if (agent := os.fork()) == 0:
            signal.signal(signal.SIGINT, handler)
            _confine(sandbox, proc, ports, theirs)
            return 0
        os.close(proc)
        theirs.close()
        said, listeners, _, _ = socket.recv_fds(ours, 4096, len(ports))
    if said != _CONFINED:
        raise OSError(said.decode() or "the agent's process was killed as it started")
    for listener in listeners:
        _thread.start_new_thread(forwarder.forward, (socket.socket(fileno=listener),))
    return agent


def _confine(sandbox: Namespaces, proc: int, ports: list[int], reaper: socket.socket) -> None:
    try:
        os.setsid()
        sandbox.confine(proc)
        listeners = [] if sandbox.network else [forwarder.listen(port) for port in ports]
        socket.send_fds(reaper, [_CONFINED], [listener.fileno() for listener in listeners])
        for listener in listeners:
            listener.close()
    except OSError as error:
        reaper.send(str(error).encode())
        os._exit(1)


def _watch_namespace(agent: int, lifeline: int, limits: TreeLimits) -> int | tuple[str, str]:
    """As `reaper.watch`, for the first process of a PID namespace, which can kill all the others in one step."""
    _thread.start_new_thread(_kill_on_hang_up, (lifeline,))
    broken: list[tuple[str, str]] = []
    if any(limits):
        _thread.start_new_thread(_kill_past_a_limit, (limits, broken))
    while (ended := os.wait())[0] != agent:
        pass
    _kill_the_others()
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    return broken[0] if broken else os.waitstatus_to_exitcode(ended[1])


def _kill_past_a_limit(limits: TreeLimits, broken: list[tuple[str, str]]) -> None:
    watch = LimitWatch(limits)
    while not (found := watch.look()):
        time.sleep(watch.pause)
    broken.append(found)
    _kill_the_others()


def _kill_on_hang_up(lifeline: int) -> None:
    with contextlib.suppress(OSError):
        os.read(lifeline, 1)
    _kill_the_others()


def _kill_the_others() -> None:
    if os.getpid() != 1:
        raise RuntimeError("the reaper is not in a PID namespace of its own")
    with contextlib.suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)
