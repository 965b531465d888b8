"""What this user holds for schedulers, by address: a token, and for TLS the authority to trust."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

from rollmesh.rpc.credentials import TOKEN_VARIABLE
from rollmesh.run.folder import write_text


@dataclass(frozen=True)
class Login:
    token: str = field(repr=False)
    ca: str | None = None


def folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "rollmesh" / "logins"


def _file(address: str) -> Path:
    return folder() / f"{quote(address.replace('localhost:', '127.0.0.1:'), safe='')}.json"


def addresses() -> list[str]:
    return sorted(unquote(file.stem) for file in folder().glob("*.json"))


def login_for(address: str, token: str | None = None) -> Login | None:
    """A token that is given, or is in ROLLMESH_TOKEN, goes before the stored one."""
    file = _file(address)
    stored = Login(**json.loads(file.read_bytes())) if file.is_file() else None
    token = token or os.environ.get(TOKEN_VARIABLE)
    return Login(token, stored.ca if stored else None) if token else stored


def store_login(address: str, login: Login) -> None:
    file = _file(address)
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    write_text(file, json.dumps(asdict(login)), 0o600)


def forget_login(address: str) -> None:
    _file(address).unlink(missing_ok=True)
