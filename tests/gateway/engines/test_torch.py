import asyncio
import threading
from collections import Counter
from contextlib import aclosing, asynccontextmanager

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from rollmesh.errors import RollmeshError, UsageError
from rollmesh.models.tree_attention.support import enable_tree_attention
from rollmesh_gateway.engines.base import BadSamplingError, EngineError, Sampling
from rollmesh_gateway.engines.torch import TorchEngine, linear
from rollmesh_gateway.engines.torch.batcher import Batcher
from rollmesh_gateway.engines.torch.generation import Generation
from rollmesh_gateway.engines.torch.sampler import Sampler
from rollmesh_gateway.engines.torch.tree_decoder import TreeDecoder
from rollmesh_learner.weights.publisher import PROBE
from tests.conftest import SMALL_MODEL
from tests.gateway.engines.engine_contract import PROMPT, EngineContract, assert_sampled_from, complete
from tests.support.tiny_models import (
    ARCHITECTURES,
    TREE_ARCHITECTURES,
    VOCAB_SIZE,
    changed_copy,
    config_for,
    make_model,
    plain_fingerprint,
    plain_logprobs,
    plain_model,
)


@asynccontextmanager
async def started(model, **sections):
    engine = TorchEngine(config_for(model, **sections))
    try:
        await engine.start()
        yield engine
    finally:
        await engine.close()


def watch_passes(engine):
    """A list that gets the number of tokens of each forward pass."""
    sizes = []
    engine._model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    return sizes


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


class TestTorchEngine(EngineContract):
    @pytest.fixture(scope="class", params=["llama", "qwen3_5_text", "gemma2"])
    @classmethod
    def model_folder(cls, request, tmp_path_factory):
        return make_model(tmp_path_factory.mktemp(request.param), request.param)

    @pytest.fixture
    async def engine(self, model_folder):
        async with started(model_folder) as engine:
            yield engine


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_each_architecture_is_exact_before_and_after_an_update(architecture, tmp_path):
    first = make_model(tmp_path / "first", architecture)
    assert enable_tree_attention(plain_model(first)) == (architecture in TREE_ARCHITECTURES)
    prompts = [PROMPT[:20], PROMPT[:20], [*PROMPT[:9], 3, 4]]
    async with started(first) as engine:
        for folder in (first, changed_copy(first, tmp_path / "second")):
            assert (await engine.load(folder)).value == plain_fingerprint(folder)
            replies = await asyncio.gather(*(complete(engine, prompt) for prompt in prompts))
            for prompt, reply in zip(prompts, replies, strict=True):
                assert_sampled_from(plain_model(folder), prompt, reply)


async def test_a_real_models_logprobs_match_plain_transformers():
    prompts = [[1, 4093, 198, 1780, 314, 216, digit, 47, 2, 198, 1, 520, 9531, 198] for digit in (33, 34)]
    async with started(SMALL_MODEL) as engine:
        replies = await asyncio.gather(*(complete(engine, p, max_tokens=5, temperature=0.8, seed=0) for p in prompts))
    plain = plain_model(SMALL_MODEL)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_sampled_from(plain, prompt, reply, 0.8)


async def test_bfloat16_keeps_the_tree_and_stays_close(llama):
    async with started(llama, model_options={"dtype": "bfloat16"}) as engine:
        passes = watch_passes(engine)
        replies = await asyncio.gather(*(complete(engine, PROMPT, seed=seed) for seed in range(2)))
        loaded = await engine.load(llama)
    assert len(passes) == 8
    assert (loaded.dtype, loaded.value) == ("bfloat16", plain_fingerprint(llama, torch.bfloat16))
    expected = plain_logprobs(plain_model(llama), PROMPT, replies[1].ids).tolist()
    assert replies[1].logprobs == pytest.approx(expected, abs=0.2)


async def test_a_shared_prompt_is_computed_once_and_a_repeated_reply_not_at_all(llama):
    async with started(llama) as engine:
        passes = watch_passes(engine)
        await asyncio.gather(*(complete(engine, PROMPT, seed=seed % 2, max_tokens=3) for seed in range(8)))
        await complete(engine, PROMPT, seed=1, max_tokens=3)
    assert passes == [len(PROMPT), 2, 2]


async def test_a_call_joins_a_batch_that_is_under_way(llama):
    async with started(llama) as engine, aclosing(engine.generate([1], Sampling(2000, 1.0))) as long:
        await anext(long)
        passes = watch_passes(engine)
        await complete(engine, [2], max_tokens=4)
    assert passes.count(2) == 4


async def test_a_caller_that_leaves_gives_up_its_place(llama):
    async with started(llama, inference={"max_batch_size": 1}) as engine:
        passes = watch_passes(engine)
        async with aclosing(engine.generate([1], Sampling(2000, 1.0))) as long:
            await anext(long)
        await complete(engine, [2])
    assert len(passes) < 100


async def test_the_model_never_runs_on_the_event_loops_thread(llama):
    threads = set()
    async with started(llama) as engine:
        engine._model.register_forward_pre_hook(lambda *_: threads.add(threading.current_thread()))
        await complete(engine, PROMPT)
        await engine.score(PROMPT)
    assert len(threads) == 1
    assert threading.current_thread() not in threads


async def test_a_prompt_that_takes_several_passes_is_exact(llama):
    prompts = [PROMPT * 9, PROMPT * 9, PROMPT * 5 + [1], PROMPT[::-1] * 4]
    async with started(llama) as engine:
        replies = await asyncio.gather(*(complete(engine, prompt) for prompt in prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_sampled_from(plain_model(llama), prompt, reply)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen3_5_text", "gemma2"])
async def test_calls_that_overfill_the_cache_all_finish_exactly(architecture, tmp_path):
    plain = plain_model(make_model(tmp_path, architecture))
    prompts = [[index, *PROMPT[:9]] for index in range(6)]
    async with started(tmp_path, inference={"cache_tokens": 32}) as engine:
        replies = await asyncio.gather(*(complete(engine, prompt, max_tokens=100) for prompt in prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert (len(reply.ids), reply.finish) == (22, "length")
        assert_sampled_from(plain, prompt, reply)


async def test_the_least_recently_used_prefix_is_evicted_first(llama):
    kept, dropped, new = ([first, *PROMPT[:19]] for first in range(3))
    async with started(llama, inference={"cache_tokens": 40}) as engine:
        passes = watch_passes(engine)
        for prompt in (kept, dropped, kept, new, kept, dropped):
            await complete(engine, prompt, max_tokens=1)
    assert passes == [20, 20, 20, 20]


@pytest.fixture(scope="module", params=["llama", "gpt_oss", "qwen3_5_text"])
def tree_and_plain(request, tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp(request.param), request.param)
    model = plain_model(folder)
    assert enable_tree_attention(model)
    return model, plain_model(folder)


_CALLS = st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=10), st.integers(1, 5), st.integers(0, 2))


@given(st.lists(st.tuples(st.lists(_CALLS, max_size=3), st.booleans()), min_size=1, max_size=6), st.integers(15, 40))
def test_no_order_of_arrivals_departures_and_evictions_changes_a_logprob(tree_and_plain, script, capacity):
    model, plain = tree_and_plain
    batcher = Batcher(TreeDecoder(model, capacity, 4), max_batch_size=4)
    logprobs, left = {}, set()

    def step(arrivals):
        for reply, chunk in batcher.step(arrivals):
            logprobs[reply] += chunk.logprobs

    lengths = {}
    for calls, one_leaves in script:
        if one_leaves and (running := [reply for reply in logprobs if not reply.ended]):
            running[0].ended = True
            left.add(running[0])
        new = {
            Generation(ids, Sampling(count, 1.0, seed=seed), len(ids) + count, None): count
            for ids, count, seed in calls
        }
        lengths |= new
        logprobs |= {reply: [] for reply in new}
        step(list(new))
    while not batcher.idle:
        step([])
    for reply in logprobs.keys() - left:
        expected = plain_logprobs(plain, reply.ids[: -lengths[reply]], reply.ids[-lengths[reply] :])
        assert logprobs[reply] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("room", [0, 1 << 20], ids=["too large to copy", "packed"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (2, 5), (1, 0), (1, 200)])
def test_accelerated_layers_compute_the_same_and_follow_new_weights(monkeypatch, room, shape):
    monkeypatch.setattr(linear, "_MOST_PACKED_BYTES", room)
    layers = torch.nn.Sequential(torch.nn.Linear(8, 12), torch.nn.Linear(12, 10, bias=False)).requires_grad_(False)
    linear.accelerate_linear_layers(layers)
    first, second = (layer.weight.normal_() for layer in layers)
    linear.accelerate_linear_layers(layers)
    states = torch.randn(*shape, 16)[..., ::2]
    assert "forward" in vars(layers[0])
    torch.testing.assert_close(layers(states), (states @ first.T + layers[0].bias) @ second.T, atol=1e-4, rtol=1e-5)


async def test_rounding_leaves_a_real_model_far_inside_the_probes_tolerance():
    async with started(SMALL_MODEL) as engine:
        served = await engine.score(PROBE)
    assert served == pytest.approx(plain_logprobs(plain_model(SMALL_MODEL), PROBE[:1], PROBE[1:]).tolist(), abs=1e-4)


def test_tokens_are_drawn_as_often_as_their_probability():
    chances = {0: 0.1, 255: 0.4, 256: 0.2, 699: 0.3}
    logits = torch.full([700], -torch.inf)
    logits[list(chances)] = torch.tensor(list(chances.values())).log() * 2
    reply = Generation([], Sampling(4000, temperature=2.0, seed=0), 4000, None)
    counts = Counter(reply.extend(Sampler(logits, 2.0)).ids[0] for _ in range(4000))
    assert {token: count / 4000 for token, count in counts.items()} == pytest.approx(chances, abs=0.025)


@pytest.mark.parametrize("prompt", [[], [VOCAB_SIZE], [-1], [1] * 2048])
async def test_an_impossible_prompt_is_refused_and_harms_no_other_call(llama, prompt):
    async with started(llama) as engine:
        bad, good = await asyncio.gather(complete(engine, prompt), complete(engine, PROMPT), return_exceptions=True)
    assert isinstance(bad, BadSamplingError)
    assert_sampled_from(plain_model(llama), PROMPT, good)


async def test_a_failed_pass_fails_its_calls_and_leaves_nothing_in_the_cache(llama):
    def fail(*_):
        raise torch.OutOfMemoryError("out of memory")

    async with started(llama) as engine:
        with engine._model.model.layers[1].register_forward_pre_hook(fail), pytest.raises(EngineError, match="memory"):
            await complete(engine, PROMPT)
        assert_sampled_from(plain_model(llama), PROMPT, await complete(engine, PROMPT))


async def test_logits_that_are_not_finite_are_never_sampled_from(llama, tmp_path):
    file = changed_copy(llama, tmp_path / "broken") / "model.safetensors"
    save_file({name: tensor * torch.nan for name, tensor in load_file(file).items()}, file)
    async with started(llama) as engine:
        await engine.load(file.parent)
        with pytest.raises(EngineError, match="not finite"):
            await complete(engine, PROMPT)
        await engine.load(None)
        assert_sampled_from(plain_model(llama), PROMPT[:30], await complete(engine, PROMPT[:30]))


async def test_a_call_that_overflows_leaves_nothing_behind_to_spoil_the_next(llama):
    async with started(llama) as engine:
        first = await complete(engine, PROMPT, max_tokens=1)
        engine._model.model.embed_tokens.weight = torch.nn.Parameter(engine._model.lm_head.weight.clone())
        engine._model.model.embed_tokens.weight.data[299] = torch.inf
        with pytest.raises(EngineError, match="not finite"):
            await complete(engine, [*PROMPT, 299])
        prompt = [*PROMPT, 7]
        assert_sampled_from(plain_model(llama), prompt, await complete(engine, prompt, max_tokens=1))
    assert_sampled_from(plain_model(llama), PROMPT, first)


async def test_another_models_weights_are_refused_and_change_nothing(llama, tmp_path):
    async with started(llama) as engine:
        with pytest.raises(RollmeshError, match="does not match"):
            await engine.load(make_model(tmp_path, intermediate_size=16))
        assert (await engine.load(None)).value == plain_fingerprint(llama)


async def test_closing_the_engine_fails_open_calls(llama):
    async with started(llama) as engine:
        chunks = engine.generate([1], Sampling(2000, 1.0))
        await anext(chunks)
    with pytest.raises(EngineError, match="closed"):
        _ = [chunk async for chunk in chunks]


@pytest.mark.parametrize("device", ["gpu", "meta", "cuda:99"])
async def test_a_wrong_device_is_named(llama, device):
    with pytest.raises(UsageError, match=f"inference.device.*{device}"):
        async with started(llama, inference={"device": device}):
            pass


@pytest.mark.parametrize("lost", ["config.json", "model.safetensors", "model.norm.weight"])
async def test_a_model_that_is_not_whole_is_a_usage_error(tmp_path, lost):
    file = make_model(tmp_path) / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if name != lost}, file)
    (tmp_path / lost).unlink(missing_ok=True)
    with pytest.raises(UsageError, match=f"model.name.*{lost}"):
        async with started(tmp_path):
            pass
