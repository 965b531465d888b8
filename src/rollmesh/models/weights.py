"""Moving weights between a learner and an engine, and proving that they arrived."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from rollmesh.errors import RollmeshError, describe
from rollmesh.models.loading import load_model

if TYPE_CHECKING:
    from rollmesh.config.model import ModelConfig

_WEIGHTS_FILE = "model.safetensors"
_ONE_SHARD = 1 << 60
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(parameters: Iterable[Tensor]) -> int:
    """The sum of the bit patterns, as signed integers, modulo 2^64. Fusing or splitting tensors keeps it."""
    total = 0
    for parameter in parameters:
        bits = parameter.detach().view(_INTEGERS[parameter.element_size()])
        # On a CPU torch would first make a widened copy.
        total += int(bits.numpy().sum(dtype=np.int64) if bits.is_cpu else bits.sum(dtype=torch.int64))
    return total % 2**64


def write_weights(model: Any, parameters: Mapping[str, Tensor], folder: Path, dtype: torch.dtype) -> int:
    """Save values for a model's unique parameters as `from_pretrained` reads them. Returns their fingerprint."""
    tensors = {name: value.detach().to("cpu", dtype) for name, value in parameters.items()}
    state = model.state_dict()
    buffers = {name: buffer.cpu() for name, buffer in model.named_buffers() if name in state}
    model.save_pretrained(folder, state_dict=tensors | buffers, max_shard_size=_ONE_SHARD)
    config = copy.deepcopy(model.config)
    config.dtype = dtype
    config.save_pretrained(folder)
    return fingerprint(tensors.values())


@torch.no_grad()
def read_weights(model: Any, settings: ModelConfig, folder: Path | None) -> None:
    """Copy a folder's weights, or `model.name`'s, into a live model. A bad folder leaves the model as it was."""
    live = dict(model.named_parameters())
    stored = _mapped(folder) if folder else {}
    if not live.keys() <= stored.keys():
        # Shards, and architectures whose tensors are stored under other names than they run with.
        stored = load_model(settings, model.dtype, torch.device("cpu"), folder).state_dict()
    for name, parameter in live.items():
        if name not in stored or stored[name].shape != parameter.shape:
            raise RollmeshError(f"{folder}: these are not weights of {settings.name}: {name} does not match")
    for name, parameter in live.items():
        parameter.copy_(stored[name])


def _mapped(folder: Path) -> dict[str, Tensor]:
    file = folder / _WEIGHTS_FILE
    try:
        return load_file(file) if file.is_file() else {}
    except (OSError, SafetensorError) as error:
        raise RollmeshError(f"{file}: cannot be read ({describe(error)})") from error
