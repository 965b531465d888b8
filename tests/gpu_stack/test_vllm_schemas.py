"""A real vLLM's reply under a schema has the logprobs of plain transformers, at any temperature."""

import pytest
import transformers

from tests.gateway.engines.engine_contract import PROMPT, assert_sampled_from, complete
from tests.gpu_stack.servers import SHAPE, started
from tests.support.tiny_models import make_model, plain_distributions, plain_model

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


async def test_logprobs_are_from_before_the_mask(tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("llama"), **SHAPE)
    plain, stop_ids = plain_model(folder), frozenset([transformers.AutoTokenizer.from_pretrained(folder).eos_token_id])
    options = {"max_tokens": 24, "top_logprobs": 2, "json_schema": SCHEMA, "stop_ids": stop_ids}
    async with started(folder, tmp_path_factory.mktemp("run")) as engine:
        for temperature in (0.6, 1.0, 1.3):
            reply = await complete(engine, PROMPT, temperature=temperature, **options)
            assert_sampled_from(plain, PROMPT, reply, temperature)
            expected = plain_distributions(plain, PROMPT, reply.ids, temperature).topk(2).values.tolist()
            shown = [sorted(top.values(), reverse=True) for top in reply.top_logprobs]
            assert shown == [pytest.approx(top, abs=1e-3) for top in expected]
