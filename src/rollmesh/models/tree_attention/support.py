"""Finding out which models can run on a tree, and that this device's kernel is right."""

import logging
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollmesh.errors import RollmeshError, describe
from rollmesh.models.tree_attention.interface import Attention, Indices
from rollmesh.models.tree_attention.layers import follow_plans, tree_inputs
from rollmesh.models.tree_attention.mixers import Mixer
from rollmesh.models.tree_attention.plan import TreePlan
from rollmesh.models.tree_attention.reference import plain_attention

log = logging.getLogger(__name__)

_PREFIX, _BRANCH = 4, 6
_FORK = np.r_[: _PREFIX + _BRANCH, _PREFIX : _PREFIX + _BRANCH]
# The mean logprob gap that rounding explains.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.25}
# Of a tensor's norm. Rounding to bfloat16 gives a tenth of this, and a wrong mask ten times as much.
_KERNEL_TOLERANCE = 0.04
_ATTENTION_KINDS = {"full_attention", "sliding_attention"}
_MIXER_KINDS = {"linear_attention", "conv"}


def enable_tree_attention(model: Any) -> bool:
    """Switch a model to trees if it then gives the same logprobs. Otherwise leave it as it was."""
    try:
        obstacle = _config_obstacle(model.config.get_text_config()) or _switch(model)
    except Exception as error:  # A model's own code may object to the plan in any way.
        obstacle = describe(error)
    if obstacle:
        log.warning("%s runs each sequence on its own, which is slower: %s", type(model).__name__, obstacle)
    return obstacle is None


def check_kernel(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Hold attention and its gradient against their definition, as this device computes them for a model's heads."""
    sizes = {layer.head_dim for layer in model.modules() if hasattr(layer, "head_dim")}
    random = torch.Generator().manual_seed(0)
    for size, attention in product(sizes, (Attention(), Attention(window=_PREFIX))):
        query, key, value, pull = (
            torch.randn(1, heads, len(_FORK), size, generator=random).to(device, dtype).requires_grad_()
            for heads in (4, 2, 2, 4)
        )
        inputs = query, key, value
        outputs = TreePlan(_FORK, device).attend(*inputs, attention), plain_attention(_FORK, *inputs, attention)
        found, expected = ([output, *torch.autograd.grad(output, inputs, pull.to(output))] for output in outputs)
        for one, other in zip(found, expected, strict=True):
            if not (error := float((one - other).detach().norm() / other.detach().norm())) <= _KERNEL_TOLERANCE:
                raise RollmeshError(
                    f"on {device}, torch {torch.__version__} computes attention over a tree wrongly (off by "
                    f"{error:.2g} of its norm). Install another torch, or set model.fast_kernels to false."
                )


def _config_obstacle(text: Any) -> str | None:
    """What rules out a tree, of the things that a short probe would not show."""
    if others := set(_layer_kinds(text)) - _ATTENTION_KINDS - _MIXER_KINDS:
        return f"it has layers of the kind {', '.join(sorted(others))}"
    if (getattr(text, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        return "its position encoding depends on the length of the sequence"
    return None


def _layer_kinds(text: Any) -> list[str]:
    if kinds := getattr(text, "layer_types", None) or getattr(text, "attention_layers", None):
        return list(kinds)
    kind = "sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"
    return ["chunked_attention" if getattr(text, "attention_chunk_size", None) else kind] * int(text.num_hidden_layers)


@torch.no_grad()
def _switch(model: Any) -> str | None:
    """Run the second branch of a fork both ways."""
    ids = np.random.default_rng(0).integers(model.config.get_text_config().vocab_size, size=len(_FORK))
    row = torch.tensor(np.r_[ids[:_PREFIX], ids[-_BRANCH:]], device=model.device)
    expected = model(input_ids=row[None], use_cache=False).logits[0, -_BRANCH:]
    undo, obstacle = follow_plans(model), None
    try:
        obstacle = _probe(model, ids, expected)
    except Exception as error:
        obstacle = describe(error)
    if obstacle:
        undo()
    return obstacle


def _probe(model: Any, ids: Indices, expected: Tensor) -> str | None:
    text, plan = model.config.get_text_config(), _WatchedPlan(_FORK, model.device)
    inputs = tree_inputs(model, ids, _FORK, model.device) | {"tree_plan": plan}
    found = model(**inputs, logits_to_keep=torch.arange(len(ids) - _BRANCH, len(ids), device=model.device)).logits[0]
    if len(plan.windows) + sum(isinstance(part, Mixer) for part in model.modules()) < text.num_hidden_layers:
        return "some of its layers cannot follow a tree"
    # A window may be too long for the probe to feel, and some models put it only into a mask.
    windows = [text.sliding_window for kind in _layer_kinds(text) if kind == "sliding_attention"]
    if windows != list(filter(None, plan.windows)):
        return "its attention does not name its window"
    gap = float((found.float().log_softmax(-1) - expected.float().log_softmax(-1)).abs().mean())
    return None if gap <= _TOLERANCE[model.dtype] else f"on a tree its logprobs are off by {gap:.2g}"


class _WatchedPlan(TreePlan):
    def __init__(self, positions: Indices, device: torch.device) -> None:
        super().__init__(positions, device)
        self.windows: list[int | None] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        self.windows.append(attention.window)
        return super().attend(query, key, value, attention)
