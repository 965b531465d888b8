"""Continuous batching: replies join and leave between forward passes."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from rollmesh.errors import describe
from rollmesh_gateway.engines.base import BadSamplingError, Chunk, EngineError
from rollmesh_gateway.engines.torch.decoder import Decoder
from rollmesh_gateway.engines.torch.generation import Generation
from rollmesh_gateway.engines.torch.sampler import NotFiniteError, Sampler

log = logging.getLogger(__name__)

Failure = EngineError | BadSamplingError
Outcome = tuple[Generation, Chunk | Failure]


class Batcher:
    """Serves replies in the order in which they came. It belongs to the model's thread."""

    def __init__(self, decoder: Decoder, max_batch_size: int) -> None:
        self._decoder = decoder
        self._max_batch_size = max_batch_size
        self._replies: list[Generation] = []

    @property
    def idle(self) -> bool:
        return not self._replies

    @torch.inference_mode()
    def step(self, arrivals: Sequence[Generation]) -> list[Outcome]:
        self._replies += arrivals
        self._drop_ended()
        batch = self._replies[: self._max_batch_size]
        try:
            # Replies that retrace cached tokens go first: once they catch up, they share the others' passes.
            outcomes = self._retrace(batch) or self._advance(batch)
        except Exception as error:  # Running out of memory, above all. Later calls may well fit.
            log.exception("a forward pass failed")
            self._decoder.clear()
            outcomes = [_fail(reply, EngineError(f"the model failed ({describe(error)[:300]})")) for reply in batch]
        if any(isinstance(outcome, NotFiniteError) for _, outcome in outcomes):
            # A NaN in the cache would reach other replies even through a mask.
            self._decoder.clear()
        self._drop_ended()
        return outcomes

    def forget(self) -> None:
        self._decoder.clear()

    def _retrace(self, batch: Sequence[Generation]) -> list[Outcome]:
        return _extend_all({reply: logits for reply in batch if (logits := self._decoder.known(reply)) is not None})

    def _advance(self, batch: Sequence[Generation]) -> list[Outcome]:
        return _extend_all(self._decoder.forward(batch)) if batch else []

    def _drop_ended(self) -> None:
        going_on = []
        for reply in self._replies:
            if reply.ended:
                self._decoder.release(reply)
            else:
                going_on.append(reply)
        self._replies = going_on


def _extend_all(logits_of: Mapping[Generation, Tensor]) -> list[Outcome]:
    predict = functools.cache(Sampler)
    return [_extend(reply, logits, predict) for reply, logits in logits_of.items()]


def _extend(reply: Generation, logits: Tensor, predict: Callable[[Tensor, float], Sampler]) -> Outcome:
    try:
        chunk = reply.extend(predict(logits, reply.sampling.temperature))
    except (EngineError, BadSamplingError) as error:
        return _fail(reply, error)
    if chunk.finish:
        reply.ended = True
    return reply, chunk


def _fail(reply: Generation, error: Failure) -> Outcome:
    reply.ended = True
    return reply, error
