"""The gateway's process with a real tokenizer, and an engine that answers at once. It takes a service's arguments."""

import itertools
import random
import sys
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path

from benchmarks.mock.agent import WORDS
from rollmesh.config import Config, load_config
from rollmesh.runtime.context import ServiceContext
from rollmesh.runtime.processes import run_service
from rollmesh_gateway.app import open_gateway
from rollmesh_gateway.engines.base import Chunk, Sampling
from rollmesh_gateway.engines.dummy import DummyEngine
from rollmesh_gateway.text.huggingface import HuggingFaceTokenizer


class InstantEngine(DummyEngine):
    def __init__(self, config: Config, words: list[int]) -> None:
        super().__init__(config)
        self._canned = itertools.cycle([random.choices(words, k=200) for _ in range(1000)])

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> AsyncGenerator[Chunk, None]:
        ids = next(self._canned)
        yield Chunk(ids, [-1.5] * len(ids), "length")


async def serve(mesh: ServiceContext) -> None:
    tokenizer = HuggingFaceTokenizer.load(mesh.config.model)
    async with open_gateway(mesh, InstantEngine(mesh.config, tokenizer.encode(f" {WORDS}")), tokenizer) as gateway:
        raise await gateway.failure


if __name__ == "__main__":
    run_service(serve(ServiceContext.from_environment(load_config(Path(sys.argv[1]), sys.argv[2:]))))
