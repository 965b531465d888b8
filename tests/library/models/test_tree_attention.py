from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollmesh.errors import RollmeshError
from rollmesh.models.tree_attention import cpu_kernel, cuda_kernel, masked, plan
from rollmesh.models.tree_attention.interface import Attention
from rollmesh.models.tree_attention.plan import TreePlan
from rollmesh.models.tree_attention.reference import plain_attention
from rollmesh.models.tree_attention.support import check_kernel, enable_tree_attention
from tests.support.tiny_models import make_model, plain_logprobs, plain_model

CPU = torch.device("cpu")


def depths(branches):
    """Each branch forks off the one before it, a share of the way down."""
    positions = []
    for share, length in branches:
        first = int(share * positions[-1]) if positions else 0
        positions += range(first, first + length)
    return np.array(positions)


def flash_scores(query, key, pack, attention):
    """As the CUDA kernel masks them, which `make test-cuda` checks: each sequence's queries are its last keys."""
    visible = torch.zeros(len(query), len(key), dtype=torch.bool)
    for queries, keys in zip(pairwise(pack.query_starts.tolist()), pairwise(pack.key_starts.tolist()), strict=True):
        distance = torch.arange(queries[0] - queries[1], 0)[:, None] - torch.arange(keys[0] - keys[1], 0)
        assert distance.shape[0] <= pack.most_queries and distance.shape[1] <= pack.most_keys
        visible[slice(*queries), slice(*keys)] = (distance >= 0) & (distance < (attention.window or len(key)))
    return (attention.scale * by_head(query, query) @ by_head(key, query).mT).masked_fill(~visible, -torch.inf)


def by_head(states, query):
    return states.float().repeat_interleave(query.shape[1] // states.shape[1], 1).transpose(0, 1)


def flash_forward(query, key, value, pack, attention):
    scores = flash_scores(query, key, pack, attention)
    return (scores.softmax(-1) @ by_head(value, query)).transpose(0, 1).to(query.dtype), scores.logsumexp(-1)


@torch.enable_grad()
def flash_backward(of_output, inputs, pack, attention):
    """Like the kernel, it takes the output and the log-sum-exps on trust."""
    query, key, value = (states.detach().float().requires_grad_() for states in inputs[:3])
    weights = (flash_scores(query, key, pack, attention) - inputs[4][..., None]).exp()
    centred = weights @ by_head(value, query) - weights.sum(-1, keepdim=True) * by_head(inputs[3].detach(), query)
    gradients = torch.autograd.grad(centred, (query, key, value), by_head(of_output, query))
    return [gradient.to(of_output.dtype) for gradient in gradients]


@contextmanager
def kernel_of(kind, threads=1):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "BLOCK_QUERIES", 5)
        patch.setattr(plan, "can_split", lambda *_: kind == "split")
        patch.setattr(plan, "can_fuse", lambda *_: kind == "fused")
        patch.setattr(masked, "_RECOMPUTE_BEYOND_KEYS", 8)
        patch.setattr(cpu_kernel, "_MANY_QUERIES", 4)
        patch.setattr(cuda_kernel, "MOST_KEYS", 40)
        patch.setattr(cuda_kernel, "flash_forward", flash_forward)
        patch.setattr(cuda_kernel, "flash_backward", flash_backward)
        patch.setattr(torch, "get_num_threads", lambda: threads)
        yield


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 0.08)])
@pytest.mark.parametrize("kind", ["split", "masked", "fused"])
@settings(max_examples=80)
@given(
    branches=st.lists(st.tuples(st.floats(0, 1), st.integers(1, 12)), min_size=1, max_size=10),
    heads=st.sampled_from([(2, 2), (6, 2), (3, 1)]),
    threads=st.integers(1, 4),
    window=st.none() | st.integers(1, 9),
    has_sinks=st.booleans(),
)
def test_attention_and_its_gradient_are_those_of_a_whole_mask(
    kind, dtype, tolerance, branches, heads, threads, window, has_sinks
):
    positions, random = depths(branches), torch.Generator().manual_seed(0)
    *inputs, pull = (
        torch.randn(1, len(positions), count, 8, generator=random).transpose(1, 2).requires_grad_()
        for count in (*heads, heads[1], heads[0])
    )
    sinks = [torch.randn(heads[0], generator=random).requires_grad_()] if has_sinks else []
    attention = Attention(0.3, window, *sinks)
    expected = plain_attention(positions, *inputs, attention)
    with kernel_of(kind, threads):
        found = TreePlan(positions, CPU).attend(*(states.to(dtype) for states in inputs), attention).float()
        gradients = torch.autograd.grad(found, inputs + sinks, pull)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    expected_gradients = torch.autograd.grad(expected, inputs + sinks, pull)
    torch.testing.assert_close(gradients, expected_gradients, rtol=tolerance, atol=tolerance)


def test_this_torch_has_the_kernel_that_splitting_needs():
    assert cpu_kernel.can_split(torch.zeros(1, 1, 1, 8), torch.zeros(1, 1, 1, 8))


def test_this_torch_takes_the_fused_kernels_arguments():
    query, key = torch.empty(9, 4, 8, device="meta"), torch.empty(13, 2, 8, device="meta")
    (pack,), attention = TreePlan(depths([(0, 6), (0.8, 3)]), query.device).packs(None), Attention(0.3, 2)
    output, sums = cuda_kernel.flash_forward(query, key, key, pack, attention)
    gradients = cuda_kernel.flash_backward(output, (query, key, key, output, sums), pack, attention)
    assert [one.shape for one in (output, *gradients)] == [query.shape, query.shape, key.shape, key.shape]


LARGE_TREES = pytest.mark.parametrize(
    "branches",
    [[(0, 32_000), (0.01, 31_000)], [(0, 32_000), *[(0.99, 30)] * 400]],
    ids=["two long conversations", "one that drifts on every turn"],
)


@LARGE_TREES
@pytest.mark.parametrize("split", [True, False])
def test_masks_grow_with_the_tree_and_not_with_its_square(branches, split):
    positions = depths(branches)
    blocks = TreePlan(positions, CPU).blocks(Attention(), torch.float32, split=split)
    assert sum(block.mask.numel() for block in blocks if block.mask is not None) <= 3 * plan.BLOCK_QUERIES * len(
        positions
    )


@LARGE_TREES
def test_no_fused_call_gathers_more_keys_than_the_limit(branches):
    packs = TreePlan(depths(branches), CPU).packs(None)
    assert max(int(pack.key_starts[-1]) for pack in packs) <= cuda_kernel.MOST_KEYS


def test_a_group_of_long_replies_is_one_fused_call():
    positions = np.r_[:7200, np.tile(np.arange(6000, 7200), 7)]
    (pack,) = TreePlan(positions, CPU).packs(None)
    assert pack.query_starts.diff().tolist() == [7200, *[1200] * 7]
    assert pack.key_starts.diff().tolist() == [7200] * 8


def test_a_kernel_that_is_wrong_on_this_device_stops_the_start(tmp_path, monkeypatch):
    model = plain_model(make_model(tmp_path))
    check_kernel(model, CPU, torch.bfloat16)
    monkeypatch.setattr(
        plan, "split_attention", lambda query, key, value, *_: masked.attend(query, key, value, None, Attention())
    )
    with pytest.raises(RollmeshError, match=r"computes attention over a tree wrongly.*model\.fast_kernels"):
        check_kernel(model, CPU, torch.bfloat16)


def test_a_window_that_is_only_in_the_mask_keeps_a_model_on_rows_however_long_it_is(tmp_path, caplog):
    shape = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 2, "num_experts": 4}
    folder = make_model(tmp_path, "qwen2_moe", moe_intermediate_size=8, shared_expert_intermediate_size=8, **shape)
    model, ids = plain_model(folder), list(range(60))
    assert not enable_tree_attention(model)
    assert "does not name its window" in caplog.text
    torch.testing.assert_close(*(plain_logprobs(one, ids[:1], ids[1:]) for one in (model, plain_model(folder))))
