"""Decoding each reply on its own, with the model's own cache, for models that cannot run on a tree."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rollmesh_gateway.engines.torch.generation import Generation


class RowDecoder:
    def __init__(self, model: Any, cache_tokens: int) -> None:
        self._model = model
        self._capacity = cache_tokens
        self._pasts: dict[Generation, Any] = {}
        parameters = inspect.signature(model.forward).parameters
        self._past_name = "cache_params" if "cache_params" in parameters else "past_key_values"
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}

    def known(self, reply: Generation) -> Tensor | None:
        return None

    def forward(self, replies: Sequence[Generation]) -> dict[Generation, Tensor]:
        room, logits = self._capacity, {}
        for reply in replies:
            room -= len(reply.ids)
            if room >= 0:
                logits[reply] = self._next_logits(reply)
            else:
                self.release(reply)
        return logits

    def release(self, reply: Generation) -> None:
        self._pasts.pop(reply, None)

    def clear(self) -> None:
        self._pasts.clear()

    def _next_logits(self, reply: Generation) -> Tensor:
        past = self._pasts.get(reply)
        ids = torch.tensor([reply.ids if past is None else reply.ids[-1:]], device=self._model.device)
        output = self._model(input_ids=ids, use_cache=True, **{self._past_name: past}, **self._options)
        self._pasts[reply] = output.get(self._past_name)
        logits: Tensor = output.logits[0, -1].to(torch.float32, copy=True)
        return logits
