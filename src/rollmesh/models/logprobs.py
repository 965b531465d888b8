"""From logits to the logprobs of chosen tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class _Chosen(torch.autograd.Function):
    """Autograd's own graph would make and keep several tensors of the logits' size. This keeps one."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, ids: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        logprobs = (logits if temperature == 1 else logits.float() / temperature).log_softmax(-1, dtype=torch.float32)
        chosen = logprobs[rows, ids]
        probabilities = logprobs.exp()
        entropy = -logprobs.mul_(probabilities).nansum(-1)[rows]
        ctx.save_for_backward(probabilities, rows, ids)
        ctx.temperature = temperature
        ctx.mark_non_differentiable(entropy)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        probabilities, rows, ids = ctx.saved_tensors
        weights = gradients[0] / ctx.temperature
        by_row = weights.new_zeros(len(probabilities)).index_add_(0, rows, weights)
        gradient = probabilities.mul_(-by_row[:, None]).index_put_((rows, ids), weights, accumulate=True)
        return gradient, None, None, None


def chosen_logprobs(logits: Tensor, rows: Tensor, ids: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """For each i, the logprob of `ids[i]` under `logits[rows[i]]`, and that row's entropy, which has no gradient."""
    logprobs, entropy = _Chosen.apply(logits, rows, ids, temperature)  # type: ignore[no-untyped-call]
    return logprobs, entropy


@torch.no_grad()
def score(model: Any, ids: Sequence[int]) -> list[float]:
    """The logprob of each token after the first, at temperature 1."""
    if len(ids) < 2:
        return []
    row = torch.tensor(list(ids), dtype=torch.int64, device=model.device)
    logits = model(input_ids=row[None, :-1], use_cache=False).logits[0]
    logprobs: list[float] = logits.float().log_softmax(-1).gather(1, row[1:, None].to(logits.device))[:, 0].tolist()
    return logprobs
