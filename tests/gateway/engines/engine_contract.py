"""What every engine that has weights promises.

Subclass `EngineContract` as `TestSomething`, with two fixtures: `model_folder`, a float32 model with its tokenizer, and
`engine`, started on it. The tests put the first weights back, so one engine may serve them all.
"""

import asyncio
import json
from contextlib import aclosing

import pytest
import torch
import transformers

from rollmesh.errors import RollmeshError
from rollmesh.models.weights import outgoing
from rollmesh.transfer.sender import BUCKET_BYTES
from rollmesh_gateway.engines.base import BadSamplingError, Chunk, Sampling
from tests.support.streams import offered
from tests.support.tiny_models import changed_copy, plain_distributions, plain_fingerprint, plain_logprobs, plain_model

# Longer than the block that any engine's prefix cache works in.
PROMPT = [5 + index * 7 % 200 for index in range(140)]


async def complete(engine, prompt, **sampling):
    """A whole reply as one chunk."""
    chunks = [
        chunk async for chunk in engine.generate(prompt, Sampling(**{"max_tokens": 8, "temperature": 1.0, **sampling}))
    ]
    assert not any(chunk.finish for chunk in chunks[:-1])
    return Chunk(
        [token for chunk in chunks for token in chunk.ids],
        [logprob for chunk in chunks for logprob in chunk.logprobs],
        chunks[-1].finish,
        [top for chunk in chunks for top in chunk.top_logprobs],
    )


def assert_sampled_from(model, prompt, reply, temperature=1.0, tolerance=1e-3):
    assert reply.ids
    assert reply.logprobs == pytest.approx(
        plain_logprobs(model, prompt, reply.ids, temperature).tolist(), abs=tolerance
    )


def stream_of(model, between=lambda tensors: tensors, **sender):
    """A model's weights on offer. `between` may meddle with the tensors on their way out."""

    def tensors(order):
        parameters = ((name, value.to(getattr(torch, order.dtype))) for name, value in model.named_parameters())
        return between(outgoing(model, parameters, order.checkpoint_format))

    return offered(tensors, **sender)


class EngineContract:
    @pytest.fixture
    def plain(self, model_folder):
        return plain_model(model_folder)

    @pytest.fixture
    def small_buckets(self, monkeypatch):
        monkeypatch.setitem(BUCKET_BYTES, "cpu", 4096)

    async def test_it_knows_the_models_limits(self, engine, plain):
        assert engine.vocab_size == plain.config.vocab_size
        assert len(PROMPT) < engine.context_length <= plain.config.max_position_embeddings

    @pytest.mark.parametrize("temperature", [1.0, 0.6, 1.7])
    async def test_logprobs_match_plain_transformers_at_the_temperature(self, engine, plain, temperature):
        reply = await complete(engine, PROMPT, temperature=temperature, seed=1)
        assert (len(reply.ids), reply.finish) == (8, "length")
        assert_sampled_from(plain, PROMPT, reply, temperature)

    async def test_temperature_zero_takes_the_likeliest_token_and_reports_it_at_one(self, engine, plain):
        reply = await complete(engine, PROMPT, temperature=0)
        assert reply.ids == plain_distributions(plain, PROMPT, reply.ids).argmax(-1).tolist()
        assert_sampled_from(plain, PROMPT, reply)

    async def test_a_stop_token_ends_the_reply_and_is_its_last(self, engine):
        free = await complete(engine, PROMPT, seed=2)
        stopped = await complete(engine, PROMPT, seed=2, stop_ids=frozenset([free.ids[3]]))
        assert (stopped.ids, stopped.finish) == (free.ids[: free.ids.index(free.ids[3]) + 1], "stop")

    async def test_a_seeded_reply_does_not_depend_on_its_batch(self, engine, plain):
        prompts = [PROMPT, PROMPT, PROMPT[:50], [*PROMPT[:50], 9, 9], PROMPT[::-1], [7]]
        together = await asyncio.gather(*(complete(engine, prompt, seed=seed) for seed, prompt in enumerate(prompts)))
        assert together[0].ids != together[1].ids
        await engine.load(None)
        for seed, (prompt, reply) in enumerate(zip(prompts, together, strict=True)):
            assert (await complete(engine, prompt, seed=seed)).ids == reply.ids
            assert_sampled_from(plain, prompt, reply)

    async def test_a_later_turn_is_exact_whether_or_not_it_keeps_the_reply(self, engine, plain):
        first = await complete(engine, PROMPT, seed=3)
        for prompt in ([*PROMPT, *first.ids, 11, 12], [*PROMPT, *first.ids[:3], 13, 14]):
            assert_sampled_from(plain, prompt, await complete(engine, prompt, seed=4))

    async def test_top_logprobs_are_the_likeliest_tokens(self, engine, plain):
        reply = await complete(engine, PROMPT, seed=5, temperature=0.7, top_logprobs=3)
        for top, expected in zip(reply.top_logprobs, plain_distributions(plain, PROMPT, reply.ids, 0.7), strict=True):
            values, ids = expected.topk(3)
            assert top == pytest.approx(dict(zip(ids.tolist(), values.tolist(), strict=True)), abs=1e-3)

    async def test_a_schema_is_enforced_and_logprobs_are_from_before_its_mask(self, engine, plain, model_folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
        fields = {"ok": {"type": "boolean"}, "op": {"enum": ["add", "sub"]}}
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        stop_ids = frozenset([tokenizer.eos_token_id])
        reply = await complete(engine, PROMPT, seed=6, max_tokens=80, json_schema=schema, stop_ids=stop_ids)
        assert (reply.finish, reply.ids[-1]) == ("stop", tokenizer.eos_token_id)
        value = json.loads(tokenizer.decode(reply.ids[:-1]))
        assert value in [{"ok": ok, "op": op} for ok in (True, False) for op in ("add", "sub")]
        assert_sampled_from(plain, PROMPT, reply)

    async def test_a_bad_schema_is_the_callers_fault_and_harms_no_other_call(self, engine, plain):
        for schema in ({"type": "no such type"}, {"$ref": "#"}):
            with pytest.raises(BadSamplingError):
                await complete(engine, PROMPT, json_schema=schema)
        assert_sampled_from(plain, PROMPT, await complete(engine, PROMPT))

    async def test_it_serves_on_after_a_caller_leaves(self, engine, plain):
        async with aclosing(engine.generate(PROMPT, Sampling(max_tokens=300, temperature=1.0))) as chunks:
            assert (await anext(chunks)).ids
        assert_sampled_from(plain, PROMPT, await complete(engine, PROMPT))

    async def test_score_matches_plain_transformers(self, engine, plain):
        expected = plain_logprobs(plain, PROMPT[:1], PROMPT[1:20]).tolist()
        assert await engine.score(PROMPT[:20]) == pytest.approx(expected, abs=1e-3)

    async def test_new_weights_are_served_with_no_stale_prefix(self, engine, plain, model_folder, tmp_path):
        changed = changed_copy(model_folder, tmp_path / "changed")
        before = await complete(engine, PROMPT, seed=7)
        try:
            loaded = await engine.load(changed)
            after = await complete(engine, PROMPT, seed=7)
        finally:
            restored = await engine.load(None)
        assert_sampled_from(plain_model(changed), PROMPT, after)
        assert after.logprobs != pytest.approx(before.logprobs, abs=1e-2)
        assert (loaded.dtype, loaded.value) == ("float32", plain_fingerprint(changed))
        assert restored.value == plain_fingerprint(model_folder)
        assert_sampled_from(plain, PROMPT, await complete(engine, PROMPT, seed=7))

    async def test_streamed_weights_are_served_whole_after_a_stream_that_broke(
        self, engine, plain, model_folder, tmp_path, small_buckets
    ):
        changed = changed_copy(model_folder, tmp_path / "changed")
        new = plain_model(changed)

        def spoiled(tensors):
            for name, value in tensors:
                yield name, value * float("nan") if name.endswith("1.self_attn.v_proj.weight") else -value

        await complete(engine, PROMPT)
        try:
            async with stream_of(new, spoiled) as stream:
                with pytest.raises(RollmeshError, match=r"v_proj\.weight is not finite"):
                    await engine.load(stream)
            async with stream_of(new) as stream:
                loaded = await engine.load(stream)
                replies = await asyncio.gather(complete(engine, PROMPT), complete(engine, PROMPT))
        finally:
            await engine.load(None)
        assert (loaded.dtype, loaded.value) == ("float32", plain_fingerprint(changed))
        for reply in replies:
            assert_sampled_from(new, PROMPT, reply)
        assert_sampled_from(plain, PROMPT, await complete(engine, PROMPT))

    async def test_half_written_weights_are_refused(self, engine, model_folder, tmp_path):
        file = changed_copy(model_folder, tmp_path / "torn") / "model.safetensors"
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
        with pytest.raises(RollmeshError, match="torn"):
            await engine.load(file.parent)
