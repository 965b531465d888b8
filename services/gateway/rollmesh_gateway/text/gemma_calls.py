"""Gemma 4's tool calls: like JSON, with bare keys, and a token for a quote.

`renderers` reads these too, but it gives the string "None" for what most of Gemma's templates write for null.
"""

import json
import re
from functools import partial
from typing import Any

from rollmesh.json_types import Json
from rollmesh_gateway.text.tool_syntax import (
    Block,
    Parsed,
    ReasoningTags,
    ReplyContext,
    declared,
    read_blocks,
    written_call,
)

_QUOTE = re.escape('<|"|>')
_NAME = re.compile(r"\s*call:([^{<]+)(?=\{)")
_CLOSER = re.compile(r"\s*<tool_call\|>")
_STRING = re.compile(rf"\s*{_QUOTE}(.*?){_QUOTE}(?=\s*[,}}\]])", re.DOTALL)
_WORD = re.compile(r"([^,}\]<]+)")
_VALUE_START = rf"\s*(?:{_QUOTE}|[{{\[]|(?:true|false|null|None|-?\d[\d.eE+-]*)\s*[,}}])"
# A bare key may hold a colon, so it lasts until one that a value follows.
_KEY = re.compile(rf"\s*{_QUOTE}(.*?){_QUOTE}\s*:|([^,}}<]*?):(?={_VALUE_START})|([^:]*):", re.DOTALL)
_MARK = re.compile(r"\s*(\S?)")


class GemmaCalls:
    opener = "<|tool_call>"
    stop_tokens = ("<turn|>", "<|tool_response>", "<eos>")
    reasoning_tags = ReasoningTags("<|channel>thought", "<channel|>", ended_by_call=True)

    def parse(self, text: str, context: ReplyContext) -> Parsed:
        return read_blocks(text, self.opener, partial(_block_at, text, context.tools))


def _block_at(text: str, tools: list[Json], place: int) -> Block | None:
    reader = _ValueReader(text, place)
    try:
        name = reader.take(_NAME)[1].strip()
        call = written_call(name, reader.value())
        end = reader.take(_CLOSER).end()
    except (ValueError, RecursionError):
        return None
    return ([call], end) if call and declared(name, tools) else None


class _ValueReader:
    def __init__(self, text: str, place: int) -> None:
        self._text = text
        self._place = place

    def take(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (found := pattern.match(self._text, self._place)):
            raise ValueError(f"expected {pattern.pattern}")
        self._place = found.end()
        return found

    def value(self) -> Any:
        if self._skip("{"):
            return dict(self._items("}", keyed=True))
        if self._skip("["):
            return self._items("]", keyed=False)
        if _STRING.match(self._text, self._place):
            return self.take(_STRING)[1]
        word = self.take(_WORD)[1].strip()
        try:
            return None if word == "None" else json.loads(word)
        except ValueError:
            return word

    def _items(self, end: str, keyed: bool) -> list[Any]:
        items: list[Any] = []
        while not self._skip(end):
            if items and not self._skip(","):
                raise ValueError("expected a comma")
            items.append((self._key(), self.value()) if keyed else self.value())
        return items

    def _key(self) -> str:
        quoted, *bare = self.take(_KEY).groups()
        return quoted if quoted is not None else "".join(filter(None, bare)).strip()

    def _skip(self, mark: str) -> bool:
        found = _MARK.match(self._text, self._place)
        if not found or found[1] != mark:
            return False
        self._place = found.end()
        return True
