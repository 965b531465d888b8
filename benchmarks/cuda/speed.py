"""Seconds and gigabytes, on a model in the shape of Qwen3-4B."""

import asyncio
import tempfile
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from benchmarks.cuda import workloads
from benchmarks.cuda.bench import Bench
from benchmarks.cuda.models import measured_config, random_model, save_random_model, settings
from benchmarks.cuda.weights import measure_weights
from benchmarks.cuda.workloads import GROUPS, attention_flops, model_flops, one_tree, packed_rows
from rollmesh.models.budget import RUNTIME, Shape, learner_budget
from rollmesh.models.tree_attention.interface import Attention
from rollmesh.models.tree_attention.masked import masked_attention
from rollmesh.models.tree_attention.plan import TreePlan
from rollmesh_gateway.engines.base import Sampling
from rollmesh_gateway.engines.torch import TorchEngine
from rollmesh_learner.algorithm.types import Batch
from rollmesh_learner.backends.network import Network
from rollmesh_learner.backends.torch import TorchBackend

MICRO_BATCH_TOKENS = 16384


def attention(bench: Bench) -> dict:
    """One layer's, forward and backward: on the tree, on packed rows, and on the tree with masks."""
    config, figures = measured_config(bench), {}
    batches = {name: workloads.groups(bench, config.vocab_size, *shape) for name, shape in GROUPS.items()}
    batches["32k with 16 forks"] = workloads.conversation(bench, config.vocab_size, 32000, 16)
    for name, batch in batches.items():
        tree, rows = one_tree(batch), packed_rows(batch, bench.tokens(4 * MICRO_BATCH_TOKENS))
        seconds = _attention_seconds(bench, config, tree.positions)
        figures[name] = {
            "tree_ms": 1e3 * seconds,
            "packed_rows_ms": 1e3 * sum(_attention_seconds(bench, config, row.positions) for row in rows),
            "masked_ms": 1e3 * _attention_seconds(bench, config, tree.positions, masked=True),
            "tree_tflops": 3.5 * attention_flops(config, tree.positions) / seconds / 1e12,
        }
    return figures


def _attention_seconds(bench: Bench, config, positions, masked: bool = False) -> float:
    heads, key_heads, plan = config.num_attention_heads, config.num_key_value_heads, TreePlan(positions, bench.device)
    *inputs, pull = (
        torch.randn(1, len(positions), count, config.head_dim, device=bench.device)
        .bfloat16()
        .transpose(1, 2)
        .requires_grad_()
        for count in (heads, key_heads, key_heads, heads)
    )

    def both_passes():
        if masked:
            output = masked_attention(*inputs, plan.blocks(Attention(), torch.bfloat16, split=False), Attention())
        else:
            output = plan.attend(*inputs, Attention())
        torch.autograd.grad(output, inputs, pull)

    both_passes()
    return bench.seconds(both_passes, 3)


def micro_batches(bench: Bench) -> dict:
    """The whole model's gradient, with weights in bfloat16 as a verl worker gathers them, and each layer recomputed."""
    network, figures = _network(bench), {}
    for name, shape in GROUPS.items():
        batch = workloads.groups(bench, network.model.config.vocab_size, *shape)
        tree, rows = one_tree(batch), packed_rows(batch, bench.tokens(MICRO_BATCH_TOKENS))
        _gradient(network, [tree])
        figures[name] = _tree_figures(bench, network, tree, repeats=3)
        figures[name]["packed_rows_seconds"] = bench.seconds(partial(_gradient, network, rows))
        figures[name]["times_faster"] = figures[name]["packed_rows_seconds"] / figures[name]["seconds"]
    return {"layers": network.model.config.num_hidden_layers, **figures}


def compiled(bench: Bench) -> dict:
    """The same with `learner.compile`, and then also with no recomputation."""
    started, figures = time.perf_counter(), {}
    network = _network(bench, compiled=True)
    figures["start_seconds"] = time.perf_counter() - started
    for name, shape in GROUPS.items():
        tree = one_tree(workloads.groups(bench, network.model.config.vocab_size, *shape))
        _gradient(network, [tree])
        figures[name] = _tree_figures(bench, network, tree, repeats=3)
    half = one_tree(workloads.groups(bench, network.model.config.vocab_size, 1, 3000, 8, 600))
    figures["3k + 8 x 600, not recomputed"] = _tree_figures(bench, network, half, repeats=3, recompute=False)
    return figures


def long_conversation(bench: Bench) -> dict:
    """Weights and gradient in bfloat16 take as much memory as one of four workers' shares of a full training."""
    network = _network(bench)
    tree = one_tree(workloads.conversation(bench, network.model.config.vocab_size, 65536 if bench.large else 16384, 16))
    budget = learner_budget(Shape.of(network.model.config), len(tree), shards=4)
    return {**_tree_figures(bench, network, tree, repeats=1), "budget_gigabytes": _allocated(budget)}


def _network(bench: Bench, compiled: bool = False) -> Network:
    network = Network(random_model(bench, measured_config(bench), torch.bfloat16), torch.bfloat16, 1.0, compiled)
    _gradient(network, [one_tree(workloads.groups(bench, network.model.config.vocab_size, 1, 400, 2, 400))])
    return network


def _gradient(network: Network, trees, recompute: bool = True) -> None:
    for tree in trees:
        network.backward(tree, lambda logprobs, _: logprobs.mean(), recompute)


def _tree_figures(bench: Bench, network: Network, tree, repeats: int, recompute: bool = True) -> dict:
    """A backward pass counts as two forward passes. The hardware's FLOPs count recomputation too."""
    bench.peak_gigabytes()
    seconds, forward = (
        bench.seconds(partial(_gradient, network, [tree], recompute), repeats),
        sum(model_flops(network.model, tree)),
    )
    return {
        "tokens": len(tree),
        "seconds": seconds,
        "model_flops_share": bench.share_of_peak(3 * forward, seconds),
        "hardware_flops_share": bench.share_of_peak((3 + recompute) * forward, seconds),
        "peak_gigabytes": bench.peak_gigabytes(),
    }


def _allocated(budget) -> float:
    return (budget.peak - budget.estimated[RUNTIME]) / 1e9


def steps(bench: Bench) -> dict:
    """The torch engine samples eight groups, and the torch back end trains on them in full, with AdamW."""
    config = measured_config(bench)
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(bench, config, folder)
        batch = workloads.groups(bench, config.vocab_size, *GROUPS["8 groups of 400 + 8 x 200"])
        sampling = asyncio.run(_sample(bench, settings(bench, folder), workloads.calls_of(batch)))
        backend = TorchBackend(settings(bench, folder))
    update = backend.train(Batch(batch, 0, 1e-6))
    bench.peak_gigabytes()
    seconds = bench.seconds(partial(backend.train, Batch(batch, 1, 1e-6)))
    training = {"tokens": update.tokens_forwarded, "seconds": seconds, "peak_gigabytes": bench.peak_gigabytes()}
    budget = learner_budget(Shape.of(config), update.tokens_forwarded)
    return {
        "sampling": sampling,
        "training": {**training, "budget_gigabytes": _allocated(budget)},
        "logprob_gap": update.logprob_gap,
    }


async def _sample(bench: Bench, config, calls) -> dict:
    """Each call's tokens and logprobs are replaced by sampled ones."""
    engine = TorchEngine(config)
    await engine.start()

    async def fill(call, seed: int) -> None:
        sampling = Sampling(len(call.completion_ids), 1.0, seed=seed)
        chunks = [chunk async for chunk in engine.generate(call.prompt_ids.tolist(), sampling)]
        call.completion_ids[:], call.logprobs[:] = [one.ids[0] for one in chunks], [one.logprobs[0] for one in chunks]

    try:
        await fill(replace(calls[0], prompt_ids=np.arange(9), completion_ids=np.zeros(2), logprobs=np.zeros(2)), 0)
        started = time.perf_counter()
        await asyncio.gather(*(fill(call, seed) for seed, call in enumerate(calls)))
        seconds = time.perf_counter() - started
    finally:
        await engine.close()
    return {"replies": len(calls), "tokens_per_second": sum(len(call.logprobs) for call in calls) / seconds}


def weights(bench: Bench) -> dict:
    return measure_weights(random_model(bench, measured_config(bench), torch.float32), bench.device)
