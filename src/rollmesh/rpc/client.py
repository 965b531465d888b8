"""The client's side of gRPC between services."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from rollmesh.limits import MIB

log = logging.getLogger(__name__)
T = TypeVar("T")

MESSAGE_OPTIONS = [("grpc.max_receive_message_length", 1024 * MIB), ("grpc.max_send_message_length", -1)]
CHANNEL_OPTIONS = [
    *MESSAGE_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
]
# A server that stops in mid-call cancels it.
_TRANSIENT = {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED}


@dataclass(frozen=True)
class Peer:
    """A service to call."""

    address: str
    ca: str | None = None
    """The PEM of the authority that signed its certificate. None means no TLS."""

    def credentials(self) -> grpc.ChannelCredentials | None:
        return grpc.ssl_channel_credentials(self.ca.encode()) if self.ca else None


class RefusalError(Exception):
    """A request that a service will not carry out. The server turns it into the RPC's status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def bearer(token: str) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),)


def bearer_token(metadata: Mapping[str, Any]) -> str:
    return str(metadata.get("authorization", "")).removeprefix("Bearer ")


class _Signed(grpc.aio.UnaryUnaryClientInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token

    async def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return await continuation(_with_token(client_call_details, self._token), request)


class _SignedStream(grpc.aio.UnaryStreamClientInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token

    async def intercept_unary_stream(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return await continuation(_with_token(client_call_details, self._token), request)


def _with_token(details: Any, token: str) -> Any:
    return details._replace(metadata=grpc.aio.Metadata(*(details.metadata or ()), *bearer(token)))


@asynccontextmanager
async def connect(peer: Peer | str, token: str | None = None) -> AsyncIterator[grpc.aio.Channel]:
    """A channel on which every RPC carries the token."""
    interceptors: list[Any] = [_Signed(token), _SignedStream(token)] if token else []
    peer = Peer(peer) if isinstance(peer, str) else peer
    if tls := peer.credentials():
        channel = grpc.aio.secure_channel(peer.address, tls, CHANNEL_OPTIONS, interceptors=interceptors)
    else:
        channel = grpc.aio.insecure_channel(peer.address, CHANNEL_OPTIONS, interceptors=interceptors)
    async with channel:
        yield channel


def blocking_channel(peer: Peer) -> Any:
    """A `grpc.Channel`. It is untyped because our stubs' types describe their asynchronous use."""
    if tls := peer.credentials():
        return grpc.secure_channel(peer.address, tls, CHANNEL_OPTIONS)
    return grpc.insecure_channel(peer.address, CHANNEL_OPTIONS)


async def persist(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat an idempotent RPC until its server, which may be starting or restarting, answers."""
    failures = 0
    while True:
        try:
            return await call()
        except grpc.aio.AioRpcError as error:
            if error.code() not in _TRANSIENT:
                raise
            failures += 1
            if failures % 60 == 0:
                log.warning("still waiting for a service: %s", error.details())
            await asyncio.sleep(min(0.05 * failures, 0.5))
