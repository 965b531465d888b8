"""A vLLM worker extension that loads new weights, from a folder or a stream, and fingerprints what it was fed."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from vllm.distributed import get_tp_group, get_world_group
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import get_model_loader
from vllm.platforms import current_platform

Named = tuple[str, torch.Tensor]

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Summing widens to 64 bits, so a large tensor is taken in pieces to spare the GPU's memory.
_PIECE = 1 << 24


class Weights:
    """vLLM adds these methods to its worker class. The gateway calls them through `/collective_rpc`.

    Only the servers that Rollmesh starts take streams, and only they can import `rollmesh`.
    """

    device: Any
    load_config: Any
    model_runner: Any
    model_config: Any
    reload_weights: Any
    _rollmesh_receiver: Any = None

    def rollmesh_load(self, path: str) -> dict[str, Any]:
        # A reload that fails part of the way leaves the model unusable, so the files are checked first.
        if problem := _unreadable(path):
            return {"refused": problem}
        self.model_config.model = path
        stored = get_model_loader(self.load_config).get_all_weights(self.model_config, self.model_runner.get_model())
        sums = []

        def summed() -> Iterator[Named]:
            for name, tensor in stored:
                sums.append(_bits(tensor.to(self.device), self.model_config.dtype))
                yield name, tensor

        if problem := self._rollmesh_reload(summed()):
            return {"refused": problem}
        return self._rollmesh_report(sum(sums))

    def rollmesh_listen(self, prefix: str) -> dict[str, str]:
        from rollmesh.transfer.receiver import Receiver

        self._rollmesh_receiver = self._rollmesh_receiver or Receiver(self.device, self.model_config.dtype)
        address = self._rollmesh_receiver.listen(f"{prefix}-{get_world_group().rank}")
        return {**asdict(address), "dtype": self._rollmesh_dtype()}

    def rollmesh_receive(self) -> dict[str, Any]:
        """Each worker is sent every tensor whole, and vLLM keeps the worker's part."""
        from rollmesh.transfer.stream import TransferError

        broken = []

        def received() -> Iterator[Named]:
            # vLLM must finish its reload even so, or it would keep half a layer, and add the next transfer's to it.
            try:
                yield from self._rollmesh_receiver.receive()
            except TransferError as error:
                broken.append(str(error))

        if problem := self._rollmesh_reload(received()):
            broken.append(problem)
        return {"broken": broken[0]} if broken else self._rollmesh_report(self._rollmesh_receiver.fingerprint)

    def _rollmesh_reload(self, tensors: Iterable[Named]) -> str | None:
        """Says what is wrong if a parameter was left as it was, which the fingerprint of what was fed cannot show."""
        model, fed = self.model_runner.get_model(), set()
        marks = _mark(model)
        if self.model_config.hf_text_config.model_type == "gpt_oss":
            tensors = _for_gpt_oss(model, tensors)

        def noted() -> Iterator[Named]:
            for name, tensor in tensors:
                fed.add(name.rpartition(".")[2])
                yield name, tensor

        # A reload fills the buffers of a layer with whatever was in memory, unless the checkpoint has them.
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        self.reload_weights(weights_iterator=(feed := noted()))
        for _ in feed:  # what the model had no use for counts all the same
            pass
        for name, buffer in model.named_buffers():
            if name in buffers and name.rpartition(".")[2] not in fed:
                buffer.data.copy_(buffers[name])
        stale = [name for name, mark in marks.items() if mark.isnan()]
        if current_platform.is_cpu():
            _repack(model)
        else:
            torch.cuda.empty_cache()  # the learner may need what the reload has left cached
        return f"vLLM's reload gave no value to {stale[0]} ({len(stale)} parameters in all)" if stale else None

    def _rollmesh_report(self, bits: int) -> dict[str, Any]:
        return {
            # The workers' add up to the fingerprint. As text, since it may not fit the integers of vLLM's own messages.
            "bits": str(bits if get_world_group().rank == 0 else 0),
            "dtype": self._rollmesh_dtype(),
            "context_length": self.model_config.max_model_len,
            "vocab_size": self.model_config.get_vocab_size(),
            "logprobs_mode": self.model_config.logprobs_mode,
        }

    def _rollmesh_dtype(self) -> str:
        return str(self.model_config.dtype).removeprefix("torch.")


def _mark(model: Any) -> dict[str, torch.Tensor]:
    """Put NaN in the first number of each parameter that text goes through. A reload writes over it, in place."""
    text = model.get_language_model() if hasattr(model, "get_language_model") else model
    # A Gemma 4 layer that reads an earlier one's keys has a norm for its own, unused, which checkpoints may lack.
    layers = (layer for layer in text.modules() if getattr(layer, "is_kv_shared_layer", False))
    unused = {id(layer.k_norm.weight) for layer in layers if getattr(layer, "k_norm", None)}
    return {
        name: parameter.data[(0,) * parameter.ndim].fill_(torch.nan)
        for name, parameter in text.named_parameters()
        if parameter.is_floating_point() and parameter.numel() and id(parameter) not in unused
    }


def _for_gpt_oss(model: Any, tensors: Iterable[Named]) -> Iterator[Named]:
    """vLLM copies sinks and fused experts past its weight loaders, and a reload loses whatever goes that way."""
    sinks, group = [layer.attn.sinks.data for layer in model.model.layers], get_tp_group()

    def split() -> Iterator[Named]:
        for name, tensor in tensors:
            owner, _, last = name.rpartition(".")
            if last == "sinks":
                sinks[int(owner.split(".")[-2])].copy_(tensor.chunk(group.world_size)[group.rank_in_group])
            if owner.endswith(".experts"):
                yield from ((f"{owner}.{index}.{last}", expert) for index, expert in enumerate(tensor))
            else:
                yield name, tensor

    return split()


def _repack(model: Any) -> None:
    """The CPU's kernels read packed weights. A reload packs neither a tied head nor, after vLLM 0.24, the experts."""
    for layer in model.modules():
        if isinstance(layer, ParallelLMHead):
            layer.quant_method.process_weights_after_loading(layer)
        elif "w13_weight" in dict(layer.named_parameters(recurse=False)) and (kernel := layer.quant_method.moe_kernel):
            kernel.fused_experts.process_weights_after_loading(layer)


def _bits(tensor: torch.Tensor, dtype: torch.dtype) -> int:
    value = (tensor.to(dtype) if tensor.is_floating_point() else tensor).reshape(-1)
    return int(sum(piece.sum(dtype=torch.int64) for piece in value.view(_INTEGERS[value.element_size()]).split(_PIECE)))


def _unreadable(path: str) -> str | None:
    folder = Path(path)
    if not folder.is_absolute():
        return None  # a name on the hub
    index = folder / "model.safetensors.index.json"
    try:
        names = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        for name in names:
            with safe_open(folder / name, "pt"):
                pass
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        return str(error)
    return None
