"""verl's FSDP engine, with prefix trees for micro-batches. Every rank must make the same calls in the same order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.distributed as distributed
import transformers
from torch import Tensor
from verl.utils.device import get_device_id
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

from rollmesh.config import Config
from rollmesh.errors import UsageError
from rollmesh.models.loading import choose_kernels
from rollmesh_learner.algorithm.loss import Objective, policy_loss
from rollmesh_learner.algorithm.prefix_tree import PrefixTree, Targets
from rollmesh_learner.backends.lora import adapters_off, add_adapters
from rollmesh_learner.backends.verl.balance import Share
from rollmesh_learner.backends.verl.lockstep import Lockstep
from rollmesh_learner.backends.verl.network import ShardedNetwork
from rollmesh_learner.backends.verl.settings import MODEL_TYPE

_ZERO: Any = np.zeros(1, np.int64)
# What a rank runs in a round in which it has no tree.
_FILLER = PrefixTree(_ZERO, _ZERO, Targets(*[_ZERO] * 6))


@EngineRegistry.register(model_type=MODEL_TYPE, backend="fsdp2", device=["cuda", "cpu"])
class TreeEngine(FSDPEngine):  # type: ignore[misc]
    takes_trees: bool

    def prepare(self, config: Config) -> None:
        self._config = config
        self._networks: list[ShardedNetwork] = []
        """The policy's, and then any reference's."""
        choose_kernels(config.model)
        self.model_config.model_type = "language_model"
        self.model_config.hf_config = _as_causal_model(self.model_config.hf_config)
        self.initialize()
        if config.algorithm.kl_coefficient and not config.learner.lora:
            self._build_fsdp_module(self._frozen(self._build_module())).eval()
        self.takes_trees = self._networks[0].takes_trees
        self._lockstep = Lockstep([network.model for network in self._networks])
        # FSDP notes which parameters train at its first pass, which must not be one with the adapters off.
        with self.eval_mode():
            for network in self._networks:
                network.score([0, 0])

    def forward_backward_batch(self, share: Share, objective: Objective) -> list[dict[str, float]] | None:
        """Add this rank's part to the batch's gradient. Returns the loss's sums, or None if any rank lacked memory."""
        self.module.eval()  # for no dropout
        return self._lockstep.attempt(lambda: self._rounds(share, objective))

    def score(self, ids: Sequence[int]) -> list[float]:
        return self._networks[0].score(list(ids))

    def to(self, device: str, model: bool = True, optimizer: bool = True, grad: bool = True) -> None:
        if device == "cpu" and model and _has_uneven_shards(self.module):
            # FSDP pads such a shard on the host at once, and verl's own copy to the host would not yet have arrived.
            self.module.to("cpu")
        super().to(device, model, optimizer, grad)
        for reference in self._networks[1:] if model else ():
            reference.model.to("cpu" if device == "cpu" else get_device_id())

    def _rounds(self, share: Share, objective: Objective) -> list[dict[str, float]]:
        sums = []
        for turn, tree in enumerate(share, 1):
            with self._gradient_sync_context(is_last_micro_batch=turn == len(share)):
                sums += self._round(tree, objective)
        return sums

    def _round(self, tree: PrefixTree | None, objective: Objective) -> list[dict[str, float]]:
        reference = self._reference_logprobs(tree or _FILLER) if objective.algorithm.kl_coefficient else None
        sums = []

        def loss(logprobs: Tensor, entropy: Tensor) -> Tensor:
            if tree is None:
                return 0 * logprobs.sum()
            value, part = policy_loss(objective, tree.targets, logprobs, reference, entropy)
            sums.append(part)
            return value * distributed.get_world_size()  # FSDP averages over the ranks, whose parts should add up.

        self._networks[0].backward(tree or _FILLER, loss, self.model_config.enable_gradient_checkpointing)
        return sums

    def _reference_logprobs(self, tree: PrefixTree) -> Tensor:
        if not self._config.learner.lora:
            return self._networks[1].logprobs(tree)
        with adapters_off(self.module):
            return self._networks[0].logprobs(tree)

    def _build_module(self) -> Any:
        model = super()._build_module().eval()
        if not model.can_generate():
            raise UsageError(f"model.name: verl cannot load a {model.config.architectures[0]}. Use the torch back end.")
        compute = PrecisionType.to_dtype(self.engine_config.mixed_precision["param_dtype"])
        self._networks.append(
            ShardedNetwork(model, compute, self._config.train.temperature, self._config.learner.compile)
        )
        if lora := self._config.learner.lora:
            add_adapters(model, lora, self._config.train.seed)
        if self.engine_config.offload_policy and _has_uneven_shards(model):
            raise UsageError(
                "learner.verl.engine.offload_policy: verl could corrupt weights whose rows do not divide among "
                f"{distributed.get_world_size()} workers. Turn it off, or change learner.verl.workers or LoRA's rank."
            )
        return model

    def _frozen(self, model: Any) -> Any:
        for parameter in model.requires_grad_(False).parameters():  # not the buffers, which need their precision
            parameter.data = parameter.data.to(self._autocast_dtype)
        return model


def _has_uneven_shards(model: Any) -> bool:
    return any(len(parameter) % distributed.get_world_size() for parameter in model.parameters() if parameter.ndim)


def _as_causal_model(config: Any) -> Any:
    """Where transformers' causal model leaves out the vision tower, so does verl, which would run it in every pass."""
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    text = config.get_text_config()
    if text is config or causal is None or causal.config_class is not type(text):
        return config
    text.architectures = [causal.__name__]
    return text
