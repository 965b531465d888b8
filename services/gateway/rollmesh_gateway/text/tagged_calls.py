"""Tool calls in which each argument stands between tags, with no quotes.

`renderers` reads these too, but it strips each value and takes an optional string of digits for a number.
"""

import re
from dataclasses import dataclass, replace
from functools import partial

from rollmesh.json_types import Json
from rollmesh_gateway.text.argument_types import WritesAs, argument_value
from rollmesh_gateway.text.tool_syntax import (
    Block,
    Parsed,
    ReasoningTags,
    ReplyContext,
    declared,
    read_blocks,
    written_call,
)


@dataclass(frozen=True, slots=True)
class CallTags:
    opener: str
    closer: str
    call_start: str
    """A pattern that captures the tool's name."""
    call_end: str
    value_start: str
    """A pattern that captures the argument's name."""
    value_end: str
    stop_tokens: tuple[str, ...]
    padding: str = ""
    """What the template puts on each side of a value."""
    only_declared: bool = False
    """A name that is not a tool's makes the call malformed."""
    reasoning_tags: ReasoningTags | None = None


QWEN = CallTags(
    opener="<tool_call>",
    closer="</tool_call>",
    call_start=r"<function=([^>\n]+)>",
    call_end="</function>",
    value_start=r"<parameter=([^>\n]*)>",
    value_end="</parameter>",
    stop_tokens=("<|im_end|>", "<|endoftext|>"),
    padding="\n",
)
GLM = CallTags(
    opener="<tool_call>",
    closer="</tool_call>",
    call_start=r"([^<\s][^<\n]*+)",
    call_end="",
    value_start=r"<arg_key>(.*?)</arg_key>\s*<arg_value>",
    value_end="</arg_value>",
    stop_tokens=("<|endoftext|>", "<|user|>", "<|observation|>"),
    only_declared=True,
)
LAGUNA = replace(GLM, stop_tokens=("</assistant>", "\u3008|EOS|\u3009"), only_declared=False)
MINIMAX = CallTags(
    opener="<minimax:tool_call>",
    closer="</minimax:tool_call>",
    call_start=r'<invoke name="([^"\n]+)">',
    call_end="</invoke>",
    value_start=r'<parameter name="([^"\n]*)">',
    value_end="</parameter>",
    stop_tokens=("[e~[",),
)
HY3 = CallTags(
    opener="<tool_calls:opensource>",
    closer="</tool_calls:opensource>",
    call_start=r"<tool_call:opensource>([^<]+)(?:<tool_sep:opensource>)?",
    call_end="</tool_call:opensource>",
    value_start=r"<arg_key:opensource>(.*?)</arg_key:opensource>\s*<arg_value:opensource>",
    value_end="</arg_value:opensource>",
    stop_tokens=("<\uff5chy_eos:opensource\uff5c>",),
    reasoning_tags=ReasoningTags("<think:opensource>", "</think:opensource>"),
)


class TaggedCalls:
    def __init__(self, tags: CallTags, writes_as: WritesAs) -> None:
        self.opener, self.stop_tokens, self.reasoning_tags = tags.opener, tags.stop_tokens, tags.reasoning_tags
        self._tags = tags
        self._writes_as = writes_as
        opener, closer, call_end, value_end = map(re.escape, (tags.opener, tags.closer, tags.call_end, tags.value_end))
        # Only where a call has an end of its own can a block hold several.
        ending = rf"\s*+{call_end}(?=\s*(?:{closer}|{tags.call_start}))" if call_end else rf"(?=\s*{closer})"
        self._call_start = re.compile(rf"\s*{tags.call_start}")
        self._call_end = re.compile(ending)
        self._closer = re.compile(rf"\s*{closer}")
        self._value_start = re.compile(rf"\s*{tags.value_start}")
        # A value may hold any tag, so it ends only where the call goes on.
        self._value_end = re.compile(rf"{value_end}(?=\s*{tags.value_start}|{ending})")
        self._next_block = re.compile(rf"{closer}\s*{opener}\s*{tags.call_start}\s*{tags.value_start}")

    def parse(self, text: str, context: ReplyContext) -> Parsed:
        return read_blocks(text, self.opener, partial(self._block_at, text, context.tools))

    def _block_at(self, text: str, tools: list[Json], place: int) -> Block | None:
        calls = []
        while start := self._call_start.match(text, place):
            name = start[1].strip()
            tool = declared(name, tools)
            arguments, place = self._arguments_at(text, start.end(), tool["parameters"] if tool else {})
            call, end = written_call(name, arguments), self._call_end.match(text, place)
            if not call or not end or (self._tags.only_declared and not tool):
                return None
            calls.append(call)
            place = end.end()
            if closer := self._closer.match(text, place):
                return calls, closer.end()
        return None

    def _arguments_at(self, text: str, place: int, parameters: Json) -> tuple[Json, int]:
        arguments = {}
        while (start := self._value_start.match(text, place)) and (end := self._value_end.search(text, start.end())):
            written = text[start.end() : end.start()]
            if self._next_block.search(written):  # this value was never closed
                break
            name, value = start[1].strip(), written.removeprefix(self._tags.padding).removesuffix(self._tags.padding)
            arguments[name] = argument_value(value, name, parameters, self._writes_as)
            place = end.end()
        return arguments, place
