"""Taking turns with a colocated vLLM."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import grpc

from rollmesh.config import Config
from rollmesh.errors import RollmeshError
from rollmesh.gpus.assignment import learners_turn
from rollmesh.rpc.client import persist
from rollmesh.v1.gateway_pb2 import SleepRequest
from rollmesh.v1.gateway_pb2_grpc import GatewayServiceStub


@asynccontextmanager
async def having_the_gpus(config: Config, gateway: GatewayServiceStub) -> AsyncIterator[None]:
    """A colocated engine sleeps from here until weights are next published."""
    if not config.colocated:
        yield
        return
    try:
        await persist(partial(gateway.Sleep, SleepRequest()))
    except grpc.aio.AioRpcError as error:
        raise RollmeshError(f"the gateway could not put vLLM to sleep: {error.details()}") from None
    with learners_turn(config):
        yield
