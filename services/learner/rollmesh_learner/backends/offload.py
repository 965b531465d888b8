"""Keeping a learner in the host's memory while vLLM has the GPU."""

from collections.abc import Iterable

import torch


def move(models: Iterable[torch.nn.Module], optimizer: torch.optim.Optimizer | None, device: torch.device) -> None:
    """The parameters stay the same objects, so the optimiser still knows them."""
    for model in models:
        model.to(device)
    for state in optimizer.state.values() if optimizer else ():
        state.update({key: value.to(device) for key, value in state.items()})


def release_gpu_memory() -> None:
    """Hand torch's cached blocks back to the driver, once the copies out of them are done."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
