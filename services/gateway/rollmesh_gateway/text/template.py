"""How a chat template turns out to write tools and their calls."""

import json
from functools import cached_property
from typing import Any

from rollmesh.json_types import Json
from rollmesh.models.chat_template import QUESTION, ChatTemplate

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
TOOL = {"type": "function", "function": {"name": "probe", "description": "probe_tool", "parameters": _PARAMETERS}}


class ToolSupport:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template

    @cached_property
    def takes_tools(self) -> bool:
        """Whether tools, calls of them and their results all reach the prompt."""
        return self._shows_tool_use({"key": "probe_argument"}) or self.wants_arguments_as_text

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        as_object = {"key": "probe_argument"}
        return not self._shows_tool_use(as_object) and self._shows_tool_use(json.dumps(as_object))

    def writes_as(self, value: Any, text: str) -> bool:
        """Whether an argument with this value is written just like one that is this string."""
        if not self._writes_bare_strings:
            return json.dumps(value, ensure_ascii=False) == text
        return self._tool_use({"key": value}) == self._tool_use({"key": text})

    @cached_property
    def _writes_bare_strings(self) -> bool:
        return self.takes_tools and self._tool_use({"key": 1}) == self._tool_use({"key": "1"}) != ""

    def _shows_tool_use(self, arguments: Json | str) -> bool:
        text = self._tool_use(arguments)
        return all(part in text for part in ("probe_tool", "probe_argument", "probe_result"))

    def _tool_use(self, arguments: Json | str) -> str:
        call = {"id": "probe0001", "type": "function", "function": {"name": "probe", "arguments": arguments}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": call["id"], "name": "probe", "content": "probe_result"}
        return self.template.probe([QUESTION, calling, result], [TOOL])
