"""The work that the CUDA path gives a GPU for a model in the shape of Qwen3-4B, counted on tensors with no data."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.cuda import workloads
from benchmarks.cuda.bench import Bench
from benchmarks.cuda.models import random_model
from benchmarks.cuda.speed import MICRO_BATCH_TOKENS
from rollmesh.models.tree_attention.cuda_kernel import fused_attention
from rollmesh.models.tree_attention.interface import Attention
from rollmesh.models.tree_attention.plan import TreePlan
from tests.support.real_shapes import MEDIUM, real_config

META = Bench(torch.device("meta"))


class Operations(TorchDispatchMode):
    """Those that write memory. On a GPU each is a launch, or for flash attention's backward pass a few."""

    def __init__(self) -> None:
        super().__init__()
        self.flash_calls = self.others = self.bytes_written = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if "flash" in function.name():
            self.flash_calls += 1
        elif not function.is_view and "empty" not in function.name():
            self.others += 1
            # `index_add_` returns the whole of what it adds to.
            written = args[3] if "index_add" in function.name() else result
            self.bytes_written += sum(one.nbytes for one in tree_leaves(written))
        return result


def work(_: Bench) -> dict:
    """The model's FLOPs forward and backward, and one layer's attention in both directions."""
    model = random_model(META, real_config(MEDIUM), torch.bfloat16)
    vocab_size, figures = model.config.vocab_size, {}
    batches = {name: workloads.groups(META, vocab_size, *shape) for name, shape in workloads.GROUPS.items()}
    for name, batch in (batches | {"32k with 16 forks": workloads.conversation(META, vocab_size, 32000, 16)}).items():
        tree, rows = workloads.one_tree(batch), workloads.packed_rows(batch, MICRO_BATCH_TOKENS)
        counted = _attention(model.config, tree.positions)
        figures[name] = {
            "tree_tflop": 3e-12 * sum(workloads.model_flops(model, tree)),
            "packed_rows_tflop": 3e-12 * sum(sum(workloads.model_flops(model, row)) for row in rows),
            "flash_calls": counted.flash_calls,
            "other_operations": counted.others,
            "gigabytes_they_write": counted.bytes_written / 1e9,
        }
    return figures


def _attention(config, positions) -> Operations:
    heads, key_heads = config.num_attention_heads, config.num_key_value_heads
    *inputs, pull = (
        torch.empty(1, len(positions), count, config.head_dim, dtype=torch.bfloat16, device=META.device)
        .transpose(1, 2)
        .requires_grad_()
        for count in (heads, key_heads, key_heads, heads)
    )
    packs = TreePlan(positions, META.device).packs(None)
    with Operations() as counted:
        torch.autograd.grad(fused_attention(*inputs, packs, Attention()), inputs, pull)
    return counted
