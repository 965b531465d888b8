"""A sidecar's part in a pod with a workspace: it lends the container a Python, and joins its executor to the runner.

The runner runs this module in the sidecar's container, out of the agent's reach.
"""

import asyncio
import os
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import rollmesh
from rollmesh.executor.borrowed import borrowed, running_module, shared_libraries
from rollmesh_sidecar import handover

_LIBRARY = str(Path(rollmesh.__file__).resolve().parents[1])
_LIST_FILES = f"""
import sys
sys.path.append({_LIBRARY!r})
import encodings.ascii, encodings.idna, encodings.latin_1, grp, pkgutil, pwd, runpy
import rollmesh.executor.pod, rollmesh.executor.terminal_agent
for module in list(sys.modules.values()):
    print(getattr(module, "__file__", None) or "", getattr(module, "__cached__", None) or "", sep="\\n")
"""
_SECONDS_TO_CONNECT = 60


def lend_python() -> None:
    """Copy as much of this Python as the executor and the `terminal` agent use, since an image may have none."""
    python, prefix = os.path.realpath(sys.executable), str(handover.FILES / "python-root")
    listed = subprocess.run([python, "-I", "-S", "-c", _LIST_FILES], capture_output=True, text=True, check=True).stdout
    modules = {os.__file__, *filter(os.path.isfile, listed.splitlines())}
    programs = [python, *(file for file in modules if file.endswith(".so"))]
    libraries = {library for program in programs for library in shared_libraries(program)}
    for file in {python, *modules, *libraries, *map(os.path.realpath, libraries)}:
        folder = prefix + os.path.realpath(os.path.dirname(file))
        os.makedirs(folder, exist_ok=True)
        shutil.copy2(file, folder)
    command = [*borrowed(python, prefix, libraries), *running_module("", [prefix + _LIBRARY])[:-1]]
    handover.RUN_MODULE.write_text(f'exec {shlex.join(command)} "$@"\n')


def _join() -> None:
    """Standard input and output are the runner's."""
    executor, deadline = socket.socket(socket.AF_UNIX), time.monotonic() + _SECONDS_TO_CONNECT
    while executor.connect_ex(str(handover.EXECUTOR)):
        if time.monotonic() > deadline:
            sys.exit("the executor did not start")
        time.sleep(0.02)

    def pass_on_requests() -> None:
        while data := os.read(0, 1 << 20):
            executor.sendall(data)
        os._exit(0)

    threading.Thread(target=pass_on_requests, daemon=True).start()
    while data := executor.recv(1 << 20):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


async def _flush() -> None:
    """Return once the span of every finished request is stored."""
    from rollmesh.rpc.client import connect, persist  # gRPC is slow to import
    from rollmesh.v1 import sidecar_pb2, sidecar_pb2_grpc

    async with connect(f"unix:{handover.SOCKETS}/trusted.sock") as channel:
        await persist(lambda: sidecar_pb2_grpc.RelayServiceStub(channel).Flush(sidecar_pb2.FlushRequest()))
    print("flushed")


if __name__ == "__main__":
    asyncio.run(_flush()) if sys.argv[1] == "flush" else _join()
