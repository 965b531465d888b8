"""Puts the gateway's parts together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from rollmesh.config import Config
from rollmesh.config.model import HostedConfig
from rollmesh.errors import RollmeshError
from rollmesh.gpus.device_names import engine_devices
from rollmesh.rpc.server import serve
from rollmesh.run.copies import own_folder
from rollmesh.runtime.context import ServiceContext
from rollmesh.telemetry.collector import open_collector
from rollmesh.telemetry.metrics import page_of, serving_metrics
from rollmesh_gateway.calls.attempts import OpenAttempts
from rollmesh_gateway.calls.handler import CallHandler
from rollmesh_gateway.calls.types import Model
from rollmesh_gateway.engines.base import Engine
from rollmesh_gateway.engines.factory import create_engine, load_tokenizer
from rollmesh_gateway.http.routes import Models, Routes
from rollmesh_gateway.policy.sampling import PolicyModel
from rollmesh_gateway.policy.weight_gate import WeightGate
from rollmesh_gateway.servicer import GatewayServicer
from rollmesh_gateway.store.token_store import SQLITE_FILE, TokenStore
from rollmesh_gateway.telemetry import metrics
from rollmesh_gateway.telemetry.observer import Observer
from rollmesh_gateway.text.chat_format import ChatFormat
from rollmesh_gateway.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from rollmesh_gateway.hosted.model import HostedModel


@dataclass(frozen=True)
class Gateway:
    port: int
    attempts: OpenAttempts
    failure: asyncio.Future[RollmeshError]
    """Done when the run must stop."""


@asynccontextmanager
async def open_gateway(
    mesh: ServiceContext, engine: Engine | None = None, tokenizer: Tokenizer | None = None
) -> AsyncIterator[Gateway]:
    """Serve until the block ends. The engine and the tokenizer are those of the config, unless they are given."""
    config = mesh.config
    failure: asyncio.Future[RollmeshError] = asyncio.get_running_loop().create_future()

    def stop(error: RollmeshError) -> None:
        if not failure.done():
            failure.set_result(error)

    async with AsyncExitStack() as stack:
        own_folder(mesh.config)
        store = TokenStore(mesh.database_url(SQLITE_FILE))
        stack.callback(store.close)
        await stack.enter_async_context(serving_metrics(config, "gateway", partial(page_of, metrics.REGISTRY)))
        others = {
            name: _hosted(stack, settings, f"model.others.{name}", settings.name or name)
            for name, settings in config.model.others.items()
        }
        policy: Model
        if config.inference.engine == "openai":
            policy = _hosted(
                stack, config.inference.openai, "inference.openai", config.model.name, config.inference.max_tokens
            )
        else:
            policy = await stack.enter_async_context(_policy_on_engine(config, store, engine, tokenizer))
        weights = policy.weights if isinstance(policy, PolicyModel) else None
        attempts = OpenAttempts(store)
        observer = Observer(config, stack.enter_context(open_collector(config.run.dir.name)))
        calls = CallHandler(config, store, attempts, stop, observer)
        api = Routes(mesh.signer, Models(config.model.name, policy, others), calls, attempts, store)
        servicer = GatewayServicer(store, attempts, api, policy, weights, stop)
        port = await stack.enter_async_context(serve(mesh.listen_address("gateway"), [servicer.service()], mesh.signer))
        yield Gateway(port, attempts, failure)


def _hosted(
    stack: AsyncExitStack, settings: HostedConfig, key_path: str, name: str, policy_max_tokens: int | None = None
) -> "HostedModel":
    # Most runs forward nothing, and can do without the HTTP client's import.
    from rollmesh_gateway.hosted.model import HostedModel
    from rollmesh_gateway.hosted.provider import Provider

    provider = Provider(settings, key_path)
    stack.push_async_callback(provider.close)
    return HostedModel(provider, name, policy_max_tokens=policy_max_tokens)


@asynccontextmanager
async def _policy_on_engine(
    config: Config, store: TokenStore, engine: Engine | None, tokenizer: Tokenizer | None
) -> AsyncIterator[PolicyModel]:
    # A wrong name or template shows here, before the engine's slow start.
    chat = ChatFormat(config.model, tokenizer or load_tokenizer(config))
    engine = engine or create_engine(config)
    try:
        await engine.start()
        weights = WeightGate(engine, store)
        await weights.restore()
        yield PolicyModel(engine, weights, chat, config.inference.max_tokens, engine_devices(config))
    finally:
        await engine.close()
