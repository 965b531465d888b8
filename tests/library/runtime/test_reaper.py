import signal
import subprocess
import sys

import psutil
import pytest

from rollmesh.runtime.processes import under_reaper

# Prints the ID of a grandchild that has left the session and lost its parent, then acts as told.
DAEMON = """
import os, sys, time
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        print(os.getpid(), flush=True)
        time.sleep(600)
    os._exit(0)
os.wait()
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
sys.exit(7)
"""


@pytest.mark.parametrize(("ending", "status"), [("exit", 7), ("lifeline", -signal.SIGKILL), ("term", -signal.SIGTERM)])
def test_detached_grandchild_ends_with_the_command(tmp_path, ending, status):
    command = under_reaper([sys.executable, "-c", DAEMON, str(tmp_path / "exit")])
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        grandchild = psutil.Process(int(process.stdout.readline()))
        {"exit": (tmp_path / "exit").touch, "lifeline": process.stdin.close, "term": process.terminate}[ending]()
        assert process.wait() == status
    assert not grandchild.is_running()
