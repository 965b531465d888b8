"""The makers' SDKs, pointed through real Envoy at a gateway whose engine each test scripts."""

from dataclasses import dataclass

import anthropic
import openai
import pytest_asyncio

from tests.gateway.harness import Client, ScriptedEngine, key_of, new_attempt, running_gateway
from tests.support.envoy import envoy_in_front_of


@dataclass
class Pod:
    url: str
    gateway: Client
    engine: ScriptedEngine
    spans: list
    openai: "openai.AsyncOpenAI | None" = None
    anthropic: "anthropic.AsyncAnthropic | None" = None

    def script(self, *replies):
        self.engine.replies = list(replies)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_pod(tmp_path_factory):
    engine, spans = ScriptedEngine(), []
    async with (
        running_gateway(tmp_path_factory.mktemp("run"), engine) as gateway,
        envoy_in_front_of(gateway.address, spans) as url,
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unset", max_retries=0) as openai_client,
        anthropic.AsyncAnthropic(base_url=url, api_key="unset", max_retries=0) as anthropic_client,
    ):
        yield Pod(url, gateway, engine, spans, openai_client, anthropic_client)


@pytest_asyncio.fixture(loop_scope="module")
async def pod(shared_pod):
    """A new attempt for each test."""
    shared_pod.gateway.attempt = new_attempt()
    shared_pod.openai.api_key = shared_pod.anthropic.api_key = key_of(shared_pod.gateway.attempt)
    shared_pod.script("Hi")
    shared_pod.engine.context_length = ScriptedEngine.context_length
    yield shared_pod
    await shared_pod.gateway.close_attempt()
