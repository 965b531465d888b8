"""Each family's weights, from the learner into a real vLLM: as a stream and as a folder, with the run's own checks."""

import shutil
import tempfile
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rollmesh.gpus.vllm_releases import RELEASES
from rollmesh.transfer.stream import Stream
from rollmesh.v1.gateway_pb2 import Policy, UpdateWeightsRequest
from rollmesh_learner.backends.factory import make_backend
from rollmesh_learner.backends.threaded import ThreadedBackend
from rollmesh_learner.weights.publisher import PROBE
from rollmesh_learner.weights.transport import SharedFolder, StreamServer
from tests.gateway.engines.engine_contract import PROMPT, assert_sampled_from, complete
from tests.gpu_stack.servers import NEWEST, SHAPE, started
from tests.support.tiny_models import config_for, make_model, plain_model

_LINEAR = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "mamba_ssm_dtype": "float32"}
FAMILIES = {
    "mistral": {},
    "qwen3_moe": {"moe_intermediate_size": 64},
    "gemma3_text": {},
    "gemma4_text": {"global_head_dim": 64, "pad_token_id": 0},
    "gpt_oss": {"intermediate_size": 64},
    "lfm2": {"conv_dim": 64, "block_dim": 64},  # published configs have these, and vLLM reads them
    "qwen3_5_text": _LINEAR,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32}
_LAYERS = {"num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "gemma3": {**_TOWER, **_LAYERS, "image_size": 224},
    "gemma4": {**_TOWER, **_LAYERS, "num_key_value_heads": 2, "head_dim": 16},
    "qwen3_5": {**_TOWER, "depth": 1, "num_heads": 2, "out_hidden_size": 64},
}
# As on a GPU. A seed would crash the CPU build in this mode, so the calls here have none.
CACHING = ["--enable-prefix-caching", "--enable-chunked-prefill"]
# The CPU's own kernel for rotary positions misreads the layout of LFM2's queries.
ARGUMENTS = {"lfm2": ['--compilation-config={"custom_ops": ["none"]}']}
# The CPU's linear attention takes only bfloat16.
DTYPES = {"qwen3_5": "bfloat16", "qwen3_5_text": "bfloat16"}
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.15}
NEED_NEWEST = {
    **RELEASES["0.24"].cannot_load,
    "lfm2": "its CPU build has no kernel for the convolutions",
    "qwen3_5": "its CPU build gives NaN from the second call on",
}
_CPU = Path("/proc/cpuinfo").read_text().split()
if "avx512f" not in _CPU or "amx_tile" in _CPU:
    NEED_NEWEST["qwen3_moe"] = "it has no float32 kernel for experts on this CPU, and its fallback crashes"


def make_family(folder, family):
    """A family with a vision tower is saved with one, as its published checkpoints are."""
    text = f"{family}_text" if family in TOWERS else family
    make_model(folder, text, **SHAPE, **FAMILIES[text])
    if family in TOWERS:
        settings = {"text_config": transformers.AutoConfig.from_pretrained(folder).to_dict()}
        whole = transformers.AutoConfig.for_model(family, **settings, vision_config=TOWERS[family])
        transformers.AutoModelForImageTextToText.from_config(whole).save_pretrained(folder)
    if text == "gemma4_text" and not NEWEST:
        rewrite(folder, with_unused_key_norms)
    return folder


def with_unused_key_norms(tensors):
    """transformers saves none for a layer that reads another's keys, and vLLM 0.24 does not start without."""
    return {
        name.replace("q_norm", "k_norm"): value.clone() for name, value in tensors.items() if "q_norm" in name
    } | tensors


def moved(tensors):
    torch.manual_seed(1)
    return {name: value + 0.05 * torch.randn_like(value) for name, value in tensors.items()}


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


async def assert_serves(engine, folder, tolerance):
    """The second call can find the first one's prompt in the cache."""
    for prompt in (PROMPT, [*PROMPT, 11, 12]):
        assert_sampled_from(plain_model(folder), prompt, await complete(engine, prompt), tolerance=tolerance)


@pytest.mark.parametrize("family", [*FAMILIES, *TOWERS])
async def test_family_serves_the_learners_weights(family, tmp_path):
    if family in NEED_NEWEST and not NEWEST:
        pytest.skip(f"on vLLM 0.24, {NEED_NEWEST[family]}. `scripts/test-gpu-stack newest` runs it.")
    dtype = DTYPES.get(family, "float32")
    tolerance, arguments = TOLERANCES[dtype], [*CACHING, *ARGUMENTS.get(family, [])]
    first = make_family(tmp_path / "first", family)
    trained = rewrite(shutil.copytree(first, tmp_path / "trained"), moved)
    async with AsyncExitStack() as stack:
        backend = await ThreadedBackend.start(partial(make_backend, config_for(trained)))
        stack.push_async_callback(backend.close)
        sockets = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engine = await stack.enter_async_context(started(first, tmp_path, dtype, arguments))
        for transport in (StreamServer(sockets, backend), SharedFolder(tmp_path / "weights", backend)):
            stack.callback(transport.withdraw)
            await engine.load(None)
            await assert_serves(engine, first, tolerance)
            assert await engine.score(PROBE) != pytest.approx(await backend.score(PROBE), abs=4 * tolerance)
            await transport.offer(request := UpdateWeightsRequest(policy=Policy(version=1, id="trained")), dtype)
            served = await engine.load(Stream(Path(request.stream)) if request.stream else Path(request.folder))
            assert served.value == transport.fingerprint(dtype)
            assert await engine.score(PROBE) == pytest.approx(await backend.score(PROBE), abs=tolerance)
            await assert_serves(engine, trained, tolerance)
