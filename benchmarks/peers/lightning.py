"""Agent Lightning's server and local controller, in front of a mock of vLLM that runs in the benchmark's process."""

import asyncio
import contextlib
import os
import random
import secrets
import tempfile
from collections.abc import AsyncIterator, Sequence
from subprocess import DEVNULL

import aiohttp
import orjson
from aiohttp import web

from benchmarks.mock.agent import WORDS
from benchmarks.mock.system import AGENT, System
from benchmarks.peers import environments
from rollmesh.runtime.processes import running
from tests.support.ports import free_ports

# Its default is 10 s.
POLL_SECONDS = 0.05
_IDS = random.choices(range(300, 49_152), k=1 << 16)


class AgentLightning(System):
    def __init__(self, pids: Sequence[int], http: aiohttp.ClientSession) -> None:
        super().__init__(pids)
        self._http = http
        self._ended = 0

    async def run(self, tasks: Sequence[dict]) -> None:
        config = {"local": {"agent_class": "agent:Agent", "env_map": {"TASK": "input"}}}
        await self._http.post("/api/rollouts", json=[{"input": task, "config": config} for task in tasks])
        wanted = self._ended + len(tasks)
        while self._ended < wanted:
            await asyncio.sleep(0.25)
            page = await (await self._http.get("/api/rollouts/terminal", params={"after": self._ended})).json()
            assert all(item["state"] == "succeeded" for item in page["items"]), page
            self._ended = page["next_after"]

    def stored_bytes(self) -> int:
        """It keeps everything in the server's memory."""
        return sum(process.memory_info().rss for process in self._roots[0].children())


async def _complete(request: web.Request) -> web.Response:
    """As vLLM answers what Agent Lightning asks for: the prompt's ids, and the reply's with their logprobs."""
    body = orjson.loads(await request.read())
    prompt_tokens = sum(message["content"].count(" ") + 6 for message in body["messages"])
    words = [f" {word}" for word in random.choices(WORDS.split(), k=body["max_tokens"])]
    logprobs = [{"token": w, "logprob": -random.random(), "bytes": list(w.encode()), "top_logprobs": []} for w in words]
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": "".join(words)},
        "logprobs": {"content": logprobs},
        "token_ids": _IDS[: len(words)],
        "finish_reason": "length",
    }
    reply = {"object": "chat.completion", "choices": [choice], "prompt_token_ids": _IDS[:prompt_tokens]}
    return web.Response(body=orjson.dumps(reply), content_type="application/json")


@contextlib.asynccontextmanager
async def agent_lightning() -> AsyncIterator[AgentLightning]:
    python, key, (port, engine_port) = environments.agent_lightning(), secrets.token_hex(), free_ports(2)
    url = f"http://127.0.0.1:{port}"
    engine = web.Application(client_max_size=1 << 24)
    engine.router.add_post("/v1/chat/completions", _complete)
    server = ["agentlightning.server", "host=127.0.0.1", f"port={port}", f"key=k{key}", "default_proxy.model_name=m"]
    controller = ["agentlightning.controller", "runner_type=local", f"local_runner.poll_interval={POLL_SECONDS}"]
    controller += [f"agl_server.url={url}", f"agl_server.key=k{key}"]
    async with contextlib.AsyncExitStack() as stack:
        await (site := web.AppRunner(engine)).setup()
        stack.push_async_callback(site.cleanup)
        await web.TCPSite(site, "127.0.0.1", engine_port).start()
        folder, env = stack.enter_context(tempfile.TemporaryDirectory()), os.environ | {"PYTHONPATH": str(AGENT.parent)}
        pids = []
        for arguments in (server, controller):
            process = running([*python, "-m", *arguments], cwd=folder, env=env, stdout=DEVNULL, stderr=DEVNULL)
            pids.append((await stack.enter_async_context(process)).pid)
        headers = {"authorization": f"Bearer k{key}"}
        http = await stack.enter_async_context(aiohttp.ClientSession(url, headers=headers, raise_for_status=True))
        async with asyncio.timeout(120):
            while not await _register(http, f"http://127.0.0.1:{engine_port}/v1"):
                await asyncio.sleep(0.2)
        yield AgentLightning(pids, http)


async def _register(http: aiohttp.ClientSession, engine: str) -> bool:
    try:
        await http.post("/api/models", json=[{"model": "m", "endpoint": engine}])
    except aiohttp.ClientConnectionError:
        return False
    return True
