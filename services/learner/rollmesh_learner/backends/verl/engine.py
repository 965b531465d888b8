"""verl's FSDP engine, with prefix trees for micro-batches. Every rank must make the same calls in the same order."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers.modeling_layers import GradientCheckpointingLayer
from verl.utils.device import get_device_id, get_device_name
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

from rollmesh.config import Config
from rollmesh.errors import UsageError
from rollmesh.models.logprobs import chosen_logprobs
from rollmesh.models.tree_attention.layers import follow_plans, tree_inputs
from rollmesh.models.tree_attention.support import enable_tree_attention
from rollmesh_learner.backends.torch.lora import adapters_off, add_adapters
from rollmesh_learner.backends.verl.balance import Share
from rollmesh_learner.backends.verl.settings import MODEL_TYPE
from rollmesh_learner.loss import Objective, policy_loss
from rollmesh_learner.tree import Indices, PrefixTree

_LOGITS_PER_CHUNK = 1 << 25
_ONE_TOKEN = np.zeros(1, np.int64)


@EngineRegistry.register(model_type=MODEL_TYPE, backend="fsdp2", device=["cuda", "cpu"])
class TreeEngine(FSDPEngine):  # type: ignore[misc]
    takes_trees: bool

    def prepare(self, config: Config) -> None:
        self._config = config
        self._device = torch.device(get_device_id())
        self.model_config.model_type = "language_model"
        self.initialize()
        self._reference = None
        if config.algorithm.kl_coefficient and not config.learner.lora:
            self._reference = self._build_fsdp_module(self._frozen(self._build_module())).eval()
        # FSDP notes which parameters train at its first pass, which must not be one with the adapters off.
        with self.eval_mode():
            self.score([0, 0])

    def forward_backward_batch(self, share: Share, objective: Objective) -> list[dict[str, float]]:
        """Add this rank's part to the batch's gradient. Returns the loss's sums."""
        self._dropout_off()
        sums = []
        for turn, tree in enumerate(share, 1):
            reference = self._reference_logprobs(tree) if objective.algorithm.kl_coefficient else None
            with self._gradient_sync_context(is_last_micro_batch=turn == len(share)):
                logits = self._tree_logits(self.module, tree)
                # The loss is taken a chunk at a time, so that the logits are never all there in float32.
                gradient = torch.zeros_like(logits)
                for rows, which in _chunks(tree, logits) if tree else ():
                    assert tree
                    chunk = logits[rows].detach().requires_grad_()
                    logprobs, entropy = self._logprobs(tree, chunk, which)
                    anchor = None if reference is None else reference[which]
                    loss, part = policy_loss(objective, tree.targets[which], logprobs, anchor, entropy)
                    # FSDP averages over the ranks, whose parts should add up.
                    gradient[rows] = torch.autograd.grad(loss * distributed.get_world_size(), chunk)[0]
                    sums.append(part)
                logits.backward(gradient)
        return sums

    def score(self, ids: Sequence[int]) -> list[float]:
        tokens, places = np.array(ids, np.int64), np.arange(len(ids) - 1)
        with _reading(self.module):
            logits = self._logits(self.module, tokens[:-1], places, places)
        return chosen_logprobs(logits, self._tensor(places), self._tensor(tokens[1:]), 1.0)[0].tolist()

    def _build_module(self) -> Any:
        model = super()._build_module().eval()
        if not model.can_generate():
            raise UsageError(f"model.name: verl cannot load a {model.config.architectures[0]}. Use the torch back end.")
        # Only the first rank is sure to have the weights yet, which the probe needs.
        verdict = [enable_tree_attention(model) if self.rank == 0 else False]
        distributed.broadcast_object_list(verdict)
        self.takes_trees = verdict[0]
        if self.takes_trees and self.rank:
            follow_plans(model)
        if lora := self._config.learner.lora:
            add_adapters(model, lora, self._config.train.seed)
        return model

    def _frozen(self, model: Any) -> Any:
        for parameter in model.requires_grad_(False).parameters():  # not the buffers, which need their precision
            parameter.data = parameter.data.to(self._autocast_dtype)
        return model

    def _dropout_off(self) -> None:
        """transformers recomputes activations only for layers in training mode, so those alone stay in it."""
        for layer in self.module.modules():
            layer.training = isinstance(layer, GradientCheckpointingLayer)

    def _reference_logprobs(self, tree: PrefixTree | None) -> Tensor | None:
        if self._reference is not None:
            with _reading(self._reference):
                logits = self._tree_logits(self._reference, tree)
        else:
            with adapters_off(self.module), _reading(self.module):
                logits = self._tree_logits(self.module, tree)
        if tree is None:
            return None
        return torch.cat([self._logprobs(tree, logits[rows], which)[0] for rows, which in _chunks(tree, logits)])

    def _tree_logits(self, model: Any, tree: PrefixTree | None) -> Tensor:
        """A row for each node that predicts a target."""
        if tree is None:
            return self._logits(model, _ONE_TOKEN, _ONE_TOKEN, _ONE_TOKEN)
        return self._logits(model, tree.ids, tree.positions, np.unique(tree.targets.nodes))

    def _logits(self, model: Any, ids: Indices, positions: Indices, nodes: Indices) -> Tensor:
        dtype = self._autocast_dtype
        inputs = tree_inputs(model, ids, positions, self._device)
        with torch.autocast(get_device_name(), torch.bfloat16, enabled=dtype == torch.bfloat16):
            logits: Tensor = model(**inputs, logits_to_keep=self._tensor(nodes)).logits.squeeze(0)
        return logits if len(logits) == len(nodes) else logits[self._tensor(nodes)]

    def _logprobs(self, tree: PrefixTree, logits: Tensor, which: slice) -> tuple[Tensor, Tensor]:
        targets = tree.targets[which]
        rows = np.unique(targets.nodes, return_inverse=True)[1]
        return chosen_logprobs(logits, self._tensor(rows), self._tensor(targets.ids), self._config.train.temperature)

    def _tensor(self, array: Indices) -> Tensor:
        return torch.tensor(array, device=self._device)


def _chunks(tree: PrefixTree, logits: Tensor) -> Iterator[tuple[slice, slice]]:
    """Slices of the logits' rows, each with the slice of the targets that they predict."""
    rows = np.unique(tree.targets.nodes, return_inverse=True)[1]
    size = max(1, _LOGITS_PER_CHUNK // logits.shape[1])
    for start in range(0, len(logits), size):
        yield slice(start, start + size), slice(*np.searchsorted(rows, [start, start + size]))


@contextmanager
def _reading(model: Any) -> Iterator[None]:
    """With no backward pass to follow, FSDP would keep gathered copies, which the next update leaves stale."""
    with torch.no_grad():
        yield
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
