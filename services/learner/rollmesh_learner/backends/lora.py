"""Low-rank adapters, through peft, which is imported only if they are used."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from rollmesh.errors import UsageError

if TYPE_CHECKING:
    from rollmesh.config.learner import LoraConfig

_ADAPTER = "default"


def add_adapters(model: Any, lora: LoraConfig, seed: int) -> None:
    """Freeze a model, and give it adapters in float32 that change nothing yet."""
    import peft

    targets = _targets(model, lora.target_modules)
    transposed = isinstance(model.get_submodule(targets[0]), Conv1D)
    settings = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, fan_in_fan_out=transposed)
    torch.manual_seed(seed)
    peft.inject_adapter_in_model(settings, model, _ADAPTER)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    model.eval()


def _targets(model: Any, wanted: list[str] | None) -> list[str]:
    head = model.get_output_embeddings()
    linear = [n for n, layer in model.named_modules() if isinstance(layer, torch.nn.Linear | Conv1D) and layer != head]
    matches = {end: [name for name in linear if f".{name}".endswith(f".{end}")] for end in wanted or ()}
    if unknown := [end for end, names in matches.items() if not names]:
        known = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
        raise UsageError(f"learner.lora.target_modules: there is no {unknown[0]!r} to adapt. The model has {known}.")
    return [name for names in matches.values() for name in names] or linear


@contextmanager
def adapters_off(model: Any) -> Iterator[None]:
    from peft.tuners.lora import LoraLayer

    layers = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


@torch.no_grad()
def merged_parameters(model: Any, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """One at a time, the parameters of the plain model that computes the same. Merging in place would add rounding."""
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            continue
        value = parameter.to(device)
        owner, adapted, rest = name.partition(".base_layer.")
        if adapted and rest == "weight":
            value = value + model.get_submodule(owner).get_delta_weight(_ADAPTER).to(device)
        yield f"{owner}.{rest}" if adapted else name, value.to(dtype)
