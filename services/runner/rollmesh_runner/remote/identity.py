"""What tells a runner from the others that share its token: its name, and the key that proves the name its own."""

import contextlib
import fcntl
import functools
import hmac
import itertools
import os
import re
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from rollmesh.rpc import logins


@contextlib.contextmanager
def name_on_this_machine() -> Iterator[str]:
    """The host's name, with a number if another runner here has it. A restarted runner so gets its old one back."""
    host = re.sub(r"[^A-Za-z0-9.-]", "-", socket.gethostname()).strip(".-")[:56] or "runner"
    with contextlib.ExitStack() as held:
        for number in itertools.count(1):
            name = host if number == 1 else f"{host}-{number}"
            try:
                fcntl.flock(held.enter_context(open(_file(f"{name}.lock"), "a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            except OSError:
                name = f"{host}-{secrets.token_hex(2)}"
            break
        yield name


@contextlib.contextmanager
def runner_key(address: str, name: str) -> Iterator[str]:
    """The key that the last runner of this name had here, unless that one is still running.

    A key that cannot be kept costs only time: after a crash, the runner waits until its old leases have run out.
    """
    secret = secrets.token_hex(16).encode()
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            private = functools.partial(os.open, mode=0o600)
            file = held.enter_context(open(_file(f"{name}.key"), "a+b", buffering=0, opener=private))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.seek(0)
            if kept := file.read():
                secret = kept
            else:
                file.write(secret)
        # One trainer must not learn the key that another knows this runner by.
        yield hmac.digest(secret, address.encode(), "sha256").hex()


def _file(name: str) -> Path:
    folder = logins.folder().with_name("runners")
    folder.mkdir(parents=True, exist_ok=True)
    return folder / quote(name, safe="")
