"""Tells a reply's reasoning, content and tool calls apart as its text arrives.

However the text is cut into parts, the result is the same, and nothing that has been given out is taken back.
"""

from collections.abc import Callable, Sequence
from typing import Literal

from rollmesh_gateway.text.detokenizer import unfinished
from rollmesh_gateway.text.tool_syntax import BareJson, Parsed

THINK, END_THINK = "<think>", "</think>"

State = Literal["start", "reasoning", "content", "calls"]


class ReplyParser:
    def __init__(self, state: State, opener: str | None, parse: Callable[[str, Sequence[int]], Parsed]) -> None:
        """Only from `start` can reasoning begin. Text from `opener` on goes to `parse`; with None, all is content."""
        self._state = state
        self._opener = opener
        self._parse = parse
        self._held = ""
        self._skip_space = state == "reasoning"

    def feed(self, text: str) -> tuple[str, str]:
        """The reasoning and the content that are now certain."""
        self._held += text
        if self._state == "start":
            self._look_for_reasoning()
        reasoning = self._take_reasoning() if self._state == "reasoning" else ""
        return reasoning, self._take_content() if self._state == "content" else ""

    def finish(self, text: str, ids: Sequence[int]) -> Parsed:
        """All that has not been given out yet."""
        reasoning, content = self.feed(text)
        if self._state == "reasoning":
            return Parsed("", [], reasoning + self._held.rstrip())
        rest = self._parse(self._held, ids) if self._state == "calls" else Parsed(self._held)
        return Parsed(content + rest.content, rest.calls, reasoning + rest.reasoning)

    def _look_for_reasoning(self) -> None:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._state, self._held, self._skip_space = "reasoning", start.removeprefix(THINK), True
        elif not THINK.startswith(start):
            self._state = "content"

    def _take_reasoning(self) -> str:
        self._drop_leading_space()
        reasoning, closed, rest = self._held.partition(END_THINK)
        if not closed:
            return self._take_before(len(self._held) - unfinished(self._held, [END_THINK]))
        self._state, self._held, self._skip_space = "content", rest, True
        return reasoning.rstrip()

    def _take_content(self) -> str:
        self._drop_leading_space()
        if self._opener == "":
            start = self._held.lstrip()
            if start.startswith(BareJson.starts):
                self._state = "calls"
            if self._state == "calls" or any(mark.startswith(start) for mark in BareJson.starts):
                return ""
            self._opener = None
        if self._opener is None:
            content, self._held = self._held, ""
            return content
        if (end := self._held.find(self._opener)) >= 0:
            self._state = "calls"
            return self._take_before(end)
        return self._take_before(len(self._held) - unfinished(self._held, [self._opener]))

    def _drop_leading_space(self) -> None:
        if self._skip_space:
            self._held = self._held.lstrip()
            self._skip_space = not self._held

    def _take_before(self, end: int) -> str:
        # White space before a tag belongs to the tag.
        taken = self._held[:end].rstrip()
        self._held = self._held[len(taken) :]
        return taken
