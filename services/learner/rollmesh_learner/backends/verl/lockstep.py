"""Letting all ranks give up a pass together when one runs out of memory.

The others would wait for ever in FSDP's next collective. So the ranks vote before each, on the CPU, and a rank that has
failed casts its vote from its handler.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from rollmesh_learner.backends.offload import is_out_of_memory

T = TypeVar("T")


class _GivenUpError(Exception):
    """Another rank ran out of memory."""


class Lockstep:
    def __init__(self, models: Sequence[Any]) -> None:
        self._models = models
        self._voters = distributed.new_group(backend="gloo")
        self._voting = self._draining = False
        for module in (module for model in models for module in model.modules() if isinstance(module, FSDPModule)):
            module.set_custom_all_gather(_Collective(distributed.all_gather_into_tensor, self._may_go_on))  # type: ignore[arg-type]
            module.set_custom_reduce_scatter(_Collective(distributed.reduce_scatter_tensor, self._may_go_on))  # type: ignore[arg-type]

    def attempt(self, work: Callable[[], T]) -> T | None:
        """None on every rank, if any ran out of memory. The gradients are then meaningless."""
        self._voting = True
        try:
            result = work()
            self._may_go_on()
            return result
        except _GivenUpError:
            pass
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._any_failed(True)
        finally:
            self._voting = False
        self._drain()
        return None

    def _may_go_on(self) -> bool:
        if self._voting and self._any_failed(False):
            raise _GivenUpError
        return not self._draining

    def _any_failed(self, failed: bool) -> bool:
        votes = torch.tensor([int(failed)])
        distributed.all_reduce(votes, group=self._voters)
        return bool(votes)

    def _drain(self) -> None:
        """End the pass in FSDP's books, with no collective. Only from torch 2.13 on is there a public call for it."""
        self._draining = True
        # Twice, since the first skips the modules that had finished, which may hold gradients of earlier rounds.
        for model in 2 * list(self._models):
            model._get_fsdp_state()._root_post_backward_final_callback()
        self._draining = False


class _Collective:
    """As FSDP's own all-gather and reduce-scatter, but it asks first."""

    def __init__(self, run: Callable[..., Any], may_go_on: Callable[[], bool]) -> None:
        self._run = run
        self._may_go_on = may_go_on

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        return self._run(output_tensor, input_tensor, **options) if self._may_go_on() else None
