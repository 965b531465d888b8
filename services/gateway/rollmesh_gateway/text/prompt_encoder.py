"""Rendered text to token ids, with the agent's text kept apart from the template's control tokens."""

import functools
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from rollmesh.limits import MIB
from rollmesh.tokens import Tokens
from rollmesh_gateway.text.tokenizer import BREAK, Tokenizer

_SHARED_PIECES = 128
_SHARED_PIECE_CHARACTERS = MIB // 16
_ATTEMPT_CHARACTERS = 4 * MIB


class PieceCache:
    """The ids of the parts of an attempt's earlier prompts."""

    def __init__(self) -> None:
        self.ids: dict[str, Tokens] = {}
        self._characters = 0

    def add(self, piece: str, ids: Tokens) -> Tokens:
        self._characters += len(piece)
        if self._characters > _ATTEMPT_CHARACTERS:
            self.ids, self._characters = {}, len(piece)
        self.ids[piece] = ids
        return ids


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, control_tokens: Collection[str], turn_tokens: Collection[str]) -> None:
        """An agent cannot spell `control_tokens`. A prompt is cached in pieces that begin with `turn_tokens`."""
        self._tokenizer = tokenizer
        breakable = [token for token in control_tokens if len(token) > 1]
        self._control = _any_of(breakable)
        self._control_in_json = re.compile(
            _any_of([orjson.dumps(t).decode()[1:-1] for t in breakable]).pattern.encode()
        )
        self._boundary = _any_of([token for token in turn_tokens if _always_starts_a_token(token, tokenizer)])
        # The rollouts of a group, and often all rollouts, begin alike.
        self._encode_shared = functools.lru_cache(_SHARED_PIECES)(self._encode)

    def as_text(self, value: Any) -> Any:
        """A JSON value in which no string holds a control token."""
        # One search of the whole is far cheaper than a walk, and nearly always finds nothing.
        with suppress(orjson.JSONEncodeError):
            if not self._control_in_json.search(orjson.dumps(value)):
                return value
        return self._broken(value)

    def _broken(self, value: Any) -> Any:
        if isinstance(value, str):
            while self._control.search(value):
                value = self._control.sub(lambda token: token[0][0] + BREAK + token[0][1:], value)
            return value
        if isinstance(value, dict):
            return {self._broken(key): self._broken(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._broken(item) for item in value]
        return value

    def encode(self, text: str, cache: PieceCache) -> Tokens:
        """The same ids as for the whole text at once. Only pieces that are new go through the tokenizer."""
        cuts = [0, *(token.start() for token in self._boundary.finditer(text, 1))]
        parts = []
        for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True):
            piece = text[start:end]
            if (ids := cache.ids.get(piece)) is None:
                encode = self._encode_shared if len(piece) <= _SHARED_PIECE_CHARACTERS else self._encode
                ids = cache.add(piece, encode(piece))
            parts.append(ids)
        return np.concatenate(parts)

    def _encode(self, piece: str) -> Tokens:
        return np.array(self._tokenizer.encode(piece), np.int32)


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _always_starts_a_token(token: str, tokenizer: Tokenizer) -> bool:
    inside_another = any(token in other[1:] for other in tokenizer.added_tokens)
    return token in tokenizer.boundaries and not inside_another
