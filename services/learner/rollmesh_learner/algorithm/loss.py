"""The loss. It is a sum over sampled tokens, so the losses of micro-batches and of ranks add up to the batch's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy.typing as npt
import torch
from torch import Tensor

from rollmesh_learner.algorithm.prefix_tree import Targets
from rollmesh_learner.algorithm.types import Batch, Trajectory, Update

if TYPE_CHECKING:
    from rollmesh.config.learner import AlgorithmConfig

_MAX_LOG_RATIO = 20.0
_MAX_KL = 10.0


@dataclass(frozen=True)
class Objective:
    """All that the loss must know of the whole batch, over every rank."""

    algorithm: AlgorithmConfig
    rollouts: int
    sampled_tokens: int
    policy_version: int

    @classmethod
    def of(cls, batch: Batch, algorithm: AlgorithmConfig) -> Self:
        sampled_tokens = sum(trajectory.sampled_tokens for trajectory in batch.trajectories)
        return cls(algorithm, len(batch.trajectories), sampled_tokens, batch.policy_version)


def with_gradient(trajectories: Sequence[Trajectory], algorithm: AlgorithmConfig) -> list[Trajectory]:
    """The rollouts that are worth a forward pass. The others count in the loss's normalisers, and add nothing."""
    return [one for one in trajectories if one.sampled_tokens and (one.advantage or algorithm.kl_coefficient)]


def policy_loss(
    objective: Objective,
    targets: Targets,
    logprobs: Tensor,
    reference_logprobs: Tensor | None = None,
    entropy: Tensor | None = None,
) -> tuple[Tensor, dict[str, float]]:
    """These targets' part of the loss, and sums for `summarise`. Each tensor has an entry for each target."""

    def tensor(array: npt.NDArray[Any]) -> Tensor:
        return torch.tensor(array, device=logprobs.device)

    algorithm = objective.algorithm
    log_ratio = logprobs - tensor(targets.sampler_logprobs)
    ratio = log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    if algorithm.loss == "clip":
        losses, dropped = _clipped(ratio, tensor(targets.advantages), algorithm)
    else:
        losses, dropped = _importance_weighted(logprobs, ratio, tensor(targets.advantages), algorithm)

    current = tensor(targets.policy_versions == objective.policy_version)
    measures = {"dropped": dropped, "current_tokens": current, "gap": log_ratio.abs() * current}
    if entropy is not None:
        measures["entropy"] = entropy
    if algorithm.kl_coefficient:
        assert reference_logprobs is not None, "a KL term needs the reference's logprobs"
        measures["kl"] = _kl(logprobs, reference_logprobs)
        losses = losses + algorithm.kl_coefficient * measures["kl"]

    if algorithm.average == "token":
        loss = losses.sum() / objective.sampled_tokens
    else:
        loss = (losses / tensor(targets.rollout_tokens)).sum() / objective.rollouts
    sums = {name: float(values.detach().sum()) for name, values in {"loss": loss, **measures}.items()}
    return loss, {"tokens": len(targets), **sums}


def _importance_weighted(
    logprobs: Tensor, ratio: Tensor, advantages: Tensor, algorithm: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    keep = (ratio >= algorithm.ratio_min) & (ratio <= algorithm.ratio_max)
    return -advantages * keep * ratio.detach() * logprobs, ~keep


def _clipped(ratio: Tensor, advantages: Tensor, algorithm: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    capped = ratio.clamp(max=1 + algorithm.clip_high)
    floored = ratio.clamp(min=1 - algorithm.clip_low, max=algorithm.dual_clip)
    clipped = torch.where(advantages >= 0, capped, floored)
    return -advantages * clipped, clipped != ratio


def _kl(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimator, which is never negative. The cap keeps one unlikely token from taking over the step."""
    log_ratio = (reference_logprobs - logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return (log_ratio.exp() - log_ratio - 1).clamp(max=_MAX_KL)


def add_up(parts: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The sums of several calls of `policy_loss`, as if from one."""
    return {name: sum(part[name] for part in parts) for name in parts[0]}


def summarise(passes: Sequence[Mapping[str, float]], grad_norms: Sequence[float], tokens_forwarded: int) -> Update:
    """A step's report, from the sums and the gradient norm of each of its updates."""
    first, total = passes[0], add_up(passes)
    metrics = {
        "loss": total["loss"] / len(passes),
        "grad_norm": sum(grad_norms) / len(grad_norms),
        "dropped_share": total["dropped"] / total["tokens"],
    }
    metrics |= {name: value / total["tokens"] for name, value in total.items() if name in ("entropy", "kl")}
    # Only the first pass runs on the weights that sampled.
    gap = first["gap"] / first["current_tokens"] if first["current_tokens"] else None
    return Update(updated=True, tokens_forwarded=tokens_forwarded, logprob_gap=gap, metrics=metrics)
