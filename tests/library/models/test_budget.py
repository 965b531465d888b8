"""The memory budget, against published parameter counts and against what real models hold on a CPU."""

import pytest
import torch
import transformers

from rollmesh.config.learner import LoraConfig
from rollmesh.models import budget
from rollmesh.models.budget import Shape, learner_budget, micro_batch_tokens
from rollmesh_learner.backends.lora import add_adapters
from tests.support.gpu_machine import A100_MEBIBYTES
from tests.support.real_shapes import LARGE, MEDIUM, SMALL, real_config

TOKENS = 128
_SHAPE = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": None,
}
FAMILIES = {
    "qwen3": {},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 96},
    "gemma3_text": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16},
    "phi3": {},  # one matrix makes its queries, keys and values
}


@pytest.fixture(params=FAMILIES)
def model(request):
    config = transformers.AutoConfig.for_model(request.param, **_SHAPE, **FAMILIES[request.param])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


@pytest.mark.parametrize(("name", "billions"), [(SMALL, 1.54), (MEDIUM, 4.02), (LARGE, 8.19)])
def test_shape_has_the_published_number_of_parameters(name, billions):
    assert round(Shape.of(real_config(name)).parameters / 1e9, 2) == billions


@pytest.mark.parametrize(("name", "context_length"), [(MEDIUM, 65536), (LARGE, 16384)])
def test_four_a100s_train_in_full(name, context_length):
    shape, card = Shape.of(real_config(name)), A100_MEBIBYTES << 20
    learner = learner_budget(shape, micro_batch_tokens(16384, context_length), shards=4)
    needs = budget.vllm_needs(shape, context_length)
    assert needs.peak < 0.85 * card
    assert budget.in_turns(learner, budget.vllm_budget(needs, int(0.85 * card)))[1] < 0.95 * card


def test_activations_are_no_fewer_than_autograd_keeps_and_under_twice_as_many(model):
    weights, kept = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}, {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.base_model(torch.zeros(1, TOKENS, dtype=torch.long), use_cache=False)
    actual = sum(storage.nbytes() for address, storage in kept.items() if address not in weights)
    lines = learner_budget(Shape.of(model.config), TOKENS, shards=1, recompute=False).estimated
    assert actual <= lines["activations and a chunk of logits"] <= 2 * actual


def test_cache_is_what_transformers_caches(model):
    with torch.no_grad():
        layers = model(torch.zeros(1, TOKENS, dtype=torch.long), use_cache=True).past_key_values.layers
    actual = sum(2 * layer.keys.nbytes for layer in layers if getattr(layer, "keys", None) is not None)
    # A window's cache leaves out the token that will come next.
    assert Shape.of(model.config).cache_bytes(TOKENS) == pytest.approx(actual, rel=0.01)


@pytest.mark.parametrize("rank", [0, 8])
def test_least_that_a_learner_needs_is_what_it_holds_after_a_step(rank):
    config = transformers.AutoConfig.for_model("qwen3", **_SHAPE)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if rank else torch.float32)
    if rank:
        add_adapters(model, LoraConfig(rank=rank), seed=0)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    model(torch.zeros(1, 4, dtype=torch.long)).logits.sum().backward()
    optimizer.step()
    moments = [value for state in optimizer.state.values() for value in state.values() if value.ndim]
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *(one.grad for one in trained), *moments))
    assert learner_budget(Shape.of(config), TOKENS, lora_rank=rank).least == held


def test_reference_model_counts_only_without_adapters_and_offloading_leaves_only_the_loading():
    shape = Shape.of(real_config(LARGE))

    def least(**options):
        return learner_budget(shape, 8192, shards=2, **options).least

    assert least(kl=True) - least() == shape.parameters
    assert least(kl=True, lora_rank=16) == least(lora_rank=16)
    assert least(offload=True) == least() // 4
