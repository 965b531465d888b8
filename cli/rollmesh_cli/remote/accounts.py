"""Logins, and the tokens that an admin issues for runners."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from rollmesh.client.locate import locate
from rollmesh.errors import RollmeshError, UsageError
from rollmesh.json_types import Json
from rollmesh.rpc import logins
from rollmesh.rpc.addresses import checked
from rollmesh.rpc.client import Peer, bearer, blocking_channel
from rollmesh.rpc.credentials import TOKEN_VARIABLE
from rollmesh.runtime.context import read_pem
from rollmesh.v1 import scheduler_pb2 as pb
from rollmesh.v1.scheduler_pb2_grpc import SchedulerServiceStub
from rollmesh_runner.remote.connection import explain_silence

_TIMEOUT = 30


def log_in(address: str, token: str, ca_file: Path | None) -> Json:
    """Store the token only if the scheduler takes it."""
    if not (token.isascii() and token.isprintable() and token.startswith("rm_")):
        raise UsageError("that is not a token: one begins with rm_, and `rollmesh runner-tokens issue RUN` makes it")
    earlier = logins.login_for(checked(address), token)
    login = logins.Login(
        token, read_pem(ca_file, "--ca", "CERTIFICATE") if ca_file else earlier.ca if earlier else None
    )
    who = _who(address, login)
    logins.store_login(address, login)
    return who


def log_out(address: str | None) -> str:
    address = _stored(address)
    if address not in logins.addresses():
        raise UsageError(f"{address}: no login is stored for this scheduler")
    logins.forget_login(address)
    return address


def who_am_i(address: str | None) -> Json:
    address = _stored(address)
    if not (login := logins.login_for(address)):
        raise UsageError(f"{address}: not logged in. Run `rollmesh login {address}`, or set {TOKEN_VARIABLE}.")
    return _who(address, login)


def issue(run: str, name: str | None) -> Json:
    name = name or f"runner-{secrets.token_hex(3)}"
    with _as_admin(run, changing=True) as (peer, token):
        return {
            "name": name,
            "token": _call(peer, token, "IssueRunnerToken", pb.IssueRunnerTokenRequest(name=name)).token,
        }


def revoke(run: str, name: str) -> None:
    with _as_admin(run, changing=True) as (peer, token):
        _call(peer, token, "RevokeRunnerToken", pb.RevokeRunnerTokenRequest(name=name))


def tokens(run: str) -> list[Json]:
    with _as_admin(run, changing=False) as (peer, token):
        found = _call(peer, token, "ListRunnerTokens", pb.ListRunnerTokensRequest()).tokens
    return [
        {
            "name": one.name,
            "issue_time": one.issue_time,
            "revoke_time": one.revoke_time or None,
            "runners": [*one.runners],
        }
        for one in found
    ]


@contextlib.contextmanager
def _as_admin(run: str, changing: bool) -> Iterator[tuple[Peer, str]]:
    with locate(run, None) as place:
        if changing and place.folder and not place.live:
            # What answers is then a second scheduler, perhaps over a copy of the ledger.
            if place.folder.in_use():
                raise RollmeshError(f"{run}: a trainer has this folder, but its scheduler does not answer. Try again.")
            if not os.access(place.folder.path, os.W_OK):
                raise UsageError(f"{run}: this folder cannot be written to")
        yield place.scheduler, place.token


def _stored(address: str | None) -> str:
    if address:
        return checked(address).replace("localhost:", "127.0.0.1:")
    known = logins.addresses()
    if len(known) != 1:
        raise UsageError(f"give one of these addresses: {', '.join(known)}" if known else "no login is stored")
    return known[0]


def _who(address: str, login: logins.Login) -> Json:
    who = _call(Peer(address, login.ca), login.token, "WhoAmI", pb.WhoAmIRequest())
    return {"scheduler": address, "role": who.role, "name": who.name or None, "tls": bool(login.ca)}


def _call(peer: Peer, token: str, method: str, request: Any) -> Any:
    with blocking_channel(peer) as channel:
        try:
            return getattr(SchedulerServiceStub(channel), method)(request, metadata=bearer(token), timeout=_TIMEOUT)
        except grpc.RpcError as error:
            details = error.details() or ""
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise RollmeshError(f"{peer.address}: {explain_silence(details, peer)}") from None
            raise UsageError(f"{peer.address}: {details}") from None
