"""The `learner` and `algorithm` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rollmesh.config.section import Section
from rollmesh.config.verl import VerlConfig

_Decay = Annotated[float, Field(ge=0, lt=1)]
_ONLY_FOR_LOSS = {
    "ratio_min": "importance",
    "ratio_max": "importance",
    "clip_low": "clip",
    "clip_high": "clip",
    "dual_clip": "clip",
}


class LoraConfig(Section):
    """Low-rank adapters, which train in place of the model's own weights."""

    rank: PositiveInt = 16
    """The rank of each adapter."""
    alpha: PositiveInt = 32
    """An adapter's output is scaled by `alpha / rank`."""
    target_modules: list[str] | None = Field(None, min_length=1)
    """The linear layers to adapt, such as `[q_proj, v_proj]`. By default, all but the output layer."""


class OptimizerConfig(Section):
    """AdamW, and how its learning rate moves. The peak is `train.learning_rate`."""

    betas: tuple[_Decay, _Decay] = (0.9, 0.999)
    """The decay rates of the two moments."""
    eps: PositiveFloat = 1e-8
    """Added to the root of the second moment."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """A longer gradient is scaled down to this norm."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    warmup_steps: NonNegativeInt = 0
    """The learning rate rises in a line, and reaches its peak at this step."""
    final_rate_ratio: float = Field(0.0, ge=0, le=1)
    """The share of the peak that a linear or cosine schedule falls towards."""


class LearnerConfig(Section):
    """How updates are computed."""

    backend: Literal["torch", "verl", "dummy"] = "torch"
    """`dummy` needs no model and updates nothing."""
    device: str = "auto"
    """Such as `cpu` or `cuda:1`. `auto` takes CUDA if it is there. verl heeds only `cpu`."""
    micro_batch_tokens: PositiveInt = 16384
    """The tokens in one forward pass. A pass may always hold one and a half times its longest call."""
    gradient_checkpointing: Literal["auto"] | bool = "auto"
    """Recompute activations to save memory. `auto` does so on CUDA, and on a CPU for large micro-batches."""
    compile: bool = False
    """Fuse each layer's small operations with `torch.compile`. It needs a C compiler, and slows the first step."""
    lora: LoraConfig | None = None
    """Train adapters only. `{}` takes the defaults."""
    optimizer: OptimizerConfig = OptimizerConfig()
    verl: VerlConfig = VerlConfig()


class AlgorithmConfig(Section):
    """What is optimised."""

    advantage: Literal["mean", "std", "rloo"] = "mean"
    """The reward less the group's mean; that over the group's standard deviation; or less the mean of the others."""
    loss: Literal["importance", "clip"] = "importance"
    """The policy gradient weighted by the learner's probability over the sampler's, or PPO's clipped objective."""
    ratio_min: float = Field(0.5, ge=0, lt=1)
    """The `importance` loss drops a token whose ratio is below this."""
    ratio_max: float = Field(5.0, gt=1)
    """The `importance` loss drops a token whose ratio is above this."""
    clip_low: float = Field(0.2, gt=0, le=1)
    """The `clip` loss stops lowering a token's probability at a ratio of 1 less this."""
    clip_high: PositiveFloat = 0.2
    """The `clip` loss stops raising a token's probability at a ratio of 1 plus this."""
    dual_clip: float | None = Field(None, gt=1)
    """The `clip` loss also drops a token with a negative advantage whose ratio is above this."""
    average: Literal["rollout", "token"] = "rollout"
    """What weighs the same in the loss: each rollout, or each sampled token."""
    kl_coefficient: NonNegativeFloat = 0.0
    """The weight of the KL divergence from `model.name`. Without LoRA, it takes a second copy of the model."""
    passes_per_batch: PositiveInt = 1
    """The optimiser steps on each batch, each over the whole of it."""

    @model_validator(mode="after")
    def _settings_fit_the_loss(self) -> Self:
        for name, loss in _ONLY_FOR_LOSS.items():
            if self.loss != loss and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"`{name}` needs `loss: {loss}`")
        return self
