"""Whether a service answers."""

from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rollmesh.rpc.client import Peer, connect, persist


async def answers(peer: Peer, seconds: float) -> bool:
    async with connect(peer) as channel:
        try:
            await _check(channel, timeout=seconds)
        except grpc.aio.AioRpcError:
            return False
    return True


async def until_it_answers(channel: grpc.aio.Channel) -> None:
    await persist(lambda: _check(channel))


def _check(channel: grpc.aio.Channel, timeout: float | None = None) -> Any:
    health: Any = health_pb2_grpc.HealthStub(channel)
    return health.Check(health_pb2.HealthCheckRequest(), timeout=timeout)
