"""The learning rate of each step."""

import math

from rollmesh.config.learner import OptimizerConfig


def learning_rate(peak: float, optimizer: OptimizerConfig, step: int, total_steps: int) -> float:
    """The rate for a step, counted from 1. A schedule reaches its end just after the last step, so no step is idle."""
    if step <= optimizer.warmup_steps:
        return peak * step / optimizer.warmup_steps
    if optimizer.schedule == "constant":
        return peak
    progress = min(1.0, (step - 1 - optimizer.warmup_steps) / max(1, total_steps - optimizer.warmup_steps))
    left = 1 - progress if optimizer.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return peak * (optimizer.final_rate_ratio + (1 - optimizer.final_rate_ratio) * left)
