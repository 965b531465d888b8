"""A reply under a schema has the model's own logprobs, against a fake vLLM that does the real one's arithmetic."""

import numpy as np
import pytest
from aiohttp import web

from rollmesh.errors import RollmeshError
from rollmesh_gateway.engines.base import BadSamplingError
from rollmesh_gateway.engines.vllm import VllmEngine
from tests.gateway.engines.engine_contract import complete
from tests.gateway.engines.fake_vllm import KEY, FakeVllm
from tests.gateway.engines.test_vllm import project

VOCABULARY, CONTEXT = 12, 512


def distribution(prefix, temperature=1.0, masked=False):
    """The grammar allows the even tokens."""
    logits = np.random.default_rng([len(prefix), prefix[-1]]).normal(0, 2, VOCABULARY) / (temperature or 1)
    if masked:
        logits[1::2] = -9999
    return logits - np.logaddexp.reduce(logits)


def likeliest(logprobs, count):
    return {int(token): logprobs[token] for token in np.argsort(-logprobs)[:count]}


class VllmWithLogits(FakeVllm):
    """It samples with the mask and the temperature, and scores a prompt with neither."""

    async def _generate(self, request):
        body = await request.json()
        ids = body["token_ids"]
        if len(ids) >= CONTEXT:
            return web.Response(status=400, text="the prompt leaves no room for a token")
        if body.get("stream"):
            return await super()._generate(request)
        scores = [None]
        for end in range(1, len(ids)):
            logprobs = distribution(ids[:end])
            shown = {ids[end]: logprobs[ids[end]]} | likeliest(logprobs, body["sampling_params"]["prompt_logprobs"])
            scores.append({token: {"logprob": logprob} for token, logprob in shown.items()})
        return web.json_response({"prompt_logprobs": scores})

    async def _events(self, prompt, sampling):
        ids, end = list(prompt), len(prompt) + sampling["max_tokens"]
        while len(ids) < end:
            logprobs = distribution(ids, sampling["temperature"], masked="structured_outputs" in sampling)
            ids.append(token := list(likeliest(logprobs, 3))[len(ids) % 3])
            shown = list(({token: logprobs[token]} | likeliest(logprobs, sampling["logprobs"])).items())
            top = [{"token_id": one, "logprob": logprob} for one, logprob in shown[: max(sampling["logprobs"], 1)]]
            content = [{"logprob": logprobs[token], "top_logprobs": top}]
            finish = "length" if len(ids) == end else None
            yield {"choices": [{"token_ids": [token], "logprobs": {"content": content}, "finish_reason": finish}]}


@pytest.fixture
async def engine(request, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLMESH_VLLM_KEY", KEY)
    async with getattr(request, "param", VllmWithLogits)() as server:
        engine = VllmEngine(project(tmp_path, {"servers": [server.url]}))
        await engine.start()
        yield engine
        await engine.close()


def assert_unmasked(prompt, reply, temperature, top=0):
    expected = [distribution(prompt + reply.ids[:done], temperature) for done in range(len(reply.ids))]
    assert reply.ids
    assert all(token % 2 == 0 for token in reply.ids)
    assert reply.logprobs == pytest.approx([one[token] for one, token in zip(expected, reply.ids, strict=True)])
    assert reply.top_logprobs == [pytest.approx(likeliest(one, top)) for one in expected if top]


@pytest.mark.parametrize("top", [0, 3])
@pytest.mark.parametrize("temperature", [0, 0.3, 0.7, 1, 1.5])
async def test_logprobs_are_from_before_the_mask_at_any_temperature(engine, temperature, top):
    reply = await complete(engine, [1, 2, 3], max_tokens=20, temperature=temperature, top_logprobs=top, json_schema={})
    assert len(reply.ids) == 20
    assert_unmasked([1, 2, 3], reply, temperature, top)


@pytest.mark.parametrize("temperature", [0.7, 1])
async def test_reply_that_fills_the_context_has_no_masked_logprob_at_its_end(engine, temperature):
    prompt = [1] * (CONTEXT - 4)
    reply = await complete(engine, prompt, max_tokens=4, temperature=temperature, json_schema={})
    assert reply.finish == "length"
    assert_unmasked(prompt, reply, temperature)


async def test_prompt_that_leaves_no_room_to_score_a_token_is_refused(engine):
    with pytest.raises(BadSamplingError, match="no room"):
        await complete(engine, [1] * (CONTEXT - 1), max_tokens=1, json_schema={})


@pytest.mark.parametrize("engine", [FakeVllm], indirect=True)
async def test_server_that_shows_no_likeliest_token_stops_the_run_and_names_the_setting(engine):
    with pytest.raises(RollmeshError, match=r"`top_logprobs`.*train\.temperature"):
        await complete(engine, [1, 2, 3], temperature=0.5, json_schema={})
