"""A network and mounts of a test's own, in which connections can vanish and a disk can fill without harm to others."""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.paths import ROOT

_UNSHARE = ["unshare", *([] if os.geteuid() == 0 else ["--user", "--map-root-user"]), "--net", "--mount"]
# Rules can go before the one for local addresses only once that has been moved.
_SET_UP = "ip link set lo up && ip rule add pref 100 lookup local && ip rule del pref 0"
_INSIDE = "ROLLMESH_TEST_ISOLATED"


def obstacle():
    """Why there can be no such place here, or None."""
    if missing := [tool for tool in ("unshare", "ip", "mount") if not shutil.which(tool)]:
        return f"{', '.join(missing)} is not installed"
    trial = f"{_SET_UP} && ip rule add ipproto tcp dport 9 blackhole && mount -t tmpfs trial {tempfile.gettempdir()}"
    done = subprocess.run([*_UNSHARE, "sh", "-c", trial], capture_output=True, text=True)
    return f"namespaces cannot be made: {done.stderr.strip()}" if done.returncode else None


def isolated(function, *arguments):
    """What a module's function returns when it is run there."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "call")
        file.write_bytes(pickle.dumps((function, arguments)))
        command = [*_UNSHARE, "sh", "-c", f'{_SET_UP} && exec "$@"', "sh", sys.executable, "-m", __name__, file]
        subprocess.run(command, cwd=ROOT, env=os.environ | {_INSIDE: "1"}, check=True)
        return pickle.loads(file.read_bytes())


@contextlib.contextmanager
def packets_dropped(port):
    """TCP to and from this port vanishes, with no reset."""
    rules = [["pref", "10", "ipproto", "tcp", end, str(port), "blackhole"] for end in ("sport", "dport")]
    for rule in rules:
        _inside("ip", "rule", "add", *rule)
    try:
        yield
    finally:
        for rule in rules:
            _inside("ip", "rule", "del", *rule)


@contextlib.contextmanager
def mount_small_disk(folder):
    folder.mkdir(parents=True)
    _inside("mount", "-t", "tmpfs", "-o", "size=256m", "small", folder)
    try:
        yield
    finally:
        _inside("umount", "--lazy", folder)


@contextlib.contextmanager
def disk_full(folder):
    assert folder.is_mount(), "only a disk of the test's own is filled"
    try:
        with open(folder / "filler", "wb", buffering=0) as filler, contextlib.suppress(OSError):
            for _ in range(4097):
                filler.write(bytes(1 << 16))
        assert shutil.disk_usage(folder).free < 1 << 20
        yield
    finally:
        (folder / "filler").unlink()


def _inside(*command):
    assert os.environ.get(_INSIDE), "this is only for a function that `isolated` runs"
    subprocess.run(command, check=True)


if __name__ == "__main__":
    call = Path(sys.argv[1])
    called, given = pickle.loads(call.read_bytes())
    call.write_bytes(pickle.dumps(called(*given)))
