"""How models write tool calls. Whatever is not a well-formed call stays text."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rollmesh.json_types import Json
from rollmesh.limits import JSON_DEPTH

# Arguments come back inside a later request, which must still be within the limit.
_ARGUMENT_DEPTH = JSON_DEPTH - 10


@dataclass(frozen=True, slots=True)
class WrittenCall:
    name: str
    arguments: str
    """A JSON object."""
    id: str | None = None


@dataclass(frozen=True, slots=True)
class Parsed:
    content: str
    calls: list[WrittenCall] = field(default_factory=list)
    reasoning: str = ""


class Syntax(Protocol):
    @property
    def opener(self) -> str | None:
        """The text that starts a call. Empty if a call is a whole reply; None if only `parse` can tell parts apart."""

    def parse(self, text: str, ids: Sequence[int], prompt_ids: Sequence[int], tools: list[Json]) -> Parsed:
        """Read the end of a reply: `text` is what follows the content, and `ids` are all that were sampled."""


def nests_within(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return True
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return False


def parse_object(text: str) -> Json | None:
    """A JSON object that can be sent on unchanged. Unlike orjson, the standard parser keeps long integers exact."""
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
    return value if _object_text(value) else None


def _object_text(value: Any) -> str | None:
    if not isinstance(value, dict) or not nests_within(value, _ARGUMENT_DEPTH):
        return None
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    except (ValueError, TypeError):  # an infinity, or half of a surrogate pair
        return None


def written_call(name: Any, arguments: Any, call_id: str | None = None) -> WrittenCall | None:
    text = _object_text(parse_object(arguments) if isinstance(arguments, str) else arguments)
    return WrittenCall(name, text, call_id) if text and name and isinstance(name, str) else None


def json_call(text: str) -> WrittenCall | None:
    call = parse_object(text) or {}
    return written_call(call.get("name"), call.get("arguments", call.get("parameters", {})))


class Hermes:
    """A JSON object between `<tool_call>` tags, as Qwen and Hermes models write it."""

    opener = "<tool_call>"
    _closer = "</tool_call>"

    def parse(self, text: str, ids: Sequence[int], prompt_ids: Sequence[int], tools: list[Json]) -> Parsed:
        content, calls, rest = "", [], text
        while self.opener in rest:
            before, _, rest = rest.partition(self.opener)
            if found := self._call_at_start(rest):
                content += before.rstrip()
                calls.append(found[0])
                rest = found[1]
            else:
                content += before + self.opener
        return Parsed((content + rest).rstrip(), calls) if calls else Parsed(text)

    def _call_at_start(self, text: str) -> tuple[WrittenCall, str] | None:
        # The JSON decides where the call ends, since an argument may hold the closing tag.
        text = text.lstrip()
        try:
            _, end = json.JSONDecoder(strict=False).raw_decode(text)
        except (ValueError, RecursionError):
            return None
        call, rest = json_call(text[:end]), text[end:].lstrip()
        return (call, rest.removeprefix(self._closer)) if call and (not rest or rest.startswith(self._closer)) else None


class BareJson:
    """A reply that is one JSON object with a tool's name, as Llama 3 writes it."""

    opener = ""
    starts = ("{", "<|python_tag|>")

    def parse(self, text: str, ids: Sequence[int], prompt_ids: Sequence[int], tools: list[Json]) -> Parsed:
        body = text.strip().removeprefix("<|python_tag|>")
        call = json_call(body)
        # An answer in JSON may have a "name" too.
        has_arguments = (parse_object(body) or {}).keys() & {"arguments", "parameters"}
        if call and has_arguments and any(tool["function"]["name"] == call.name for tool in tools):
            return Parsed("", [call])
        return Parsed(text)
