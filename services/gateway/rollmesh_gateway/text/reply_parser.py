"""Tells a reply's reasoning, content and tool calls apart as its text arrives.

However the text is cut into parts, the result is the same, and nothing that has been given out is taken back.
"""

from collections.abc import Callable, Sequence
from typing import Literal

from rollmesh_gateway.text.detokenizer import unfinished
from rollmesh_gateway.text.tool_syntax import THINK_TAGS, BareJson, Parsed, Part, ReasoningTags

State = Part | Literal["calls"]


class ReplyParser:
    def __init__(
        self,
        state: State,
        opener: str | None,
        parse: Callable[[str, Sequence[int]], Parsed],
        tags: ReasoningTags = THINK_TAGS,
        skip_space: bool = False,
    ) -> None:
        """Only from `start` can reasoning begin. Text from `opener` on goes to `parse`; with None, all is content."""
        self._state = state
        self._opener = opener
        self._parse = parse
        self._tags = tags
        self._held = ""
        self._skip_space = skip_space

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
            if self._call_in_reasoning() is not None and (rest := self._parse(self._held, ids)).calls:
                return Parsed(rest.content, rest.calls, reasoning)
            return Parsed("", [], reasoning + self._held.rstrip())
        rest = self._parse(self._held, ids) if self._state == "calls" else Parsed(self._held)
        return Parsed(content + rest.content, rest.calls, reasoning + rest.reasoning)

    def _look_for_reasoning(self) -> None:
        start = self._held.lstrip()
        if start.startswith(self._tags.start):
            self._state, self._held, self._skip_space = "reasoning", start.removeprefix(self._tags.start), True
        elif not self._tags.start.startswith(start):
            self._state = "content"

    def _take_reasoning(self) -> str:
        self._drop_leading_space()
        reasoning, closed, rest = self._held.partition(self._tags.end)
        if closed:
            self._state, self._held, self._skip_space = "content", rest, True
            return reasoning.rstrip()
        if (call := self._call_in_reasoning()) is not None:
            return self._take_before(call)
        marks = [self._tags.end, self._opener] if self._opener and self._tags.ended_by_call else [self._tags.end]
        return self._take_before(len(self._held) - unfinished(self._held, marks))

    def _call_in_reasoning(self) -> int | None:
        """Where one starts that counts, unless the reasoning is closed after it."""
        start = self._held.find(self._opener) if self._opener and self._tags.ended_by_call else -1
        return start if start >= 0 else None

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
