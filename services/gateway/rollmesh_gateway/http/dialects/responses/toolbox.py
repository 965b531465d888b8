"""Responses' kinds of tool as the functions that a model sees, and its calls as the items that an agent expects."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson
from pydantic import BaseModel

from rollmesh.json_types import Json
from rollmesh_gateway.calls.types import ToolCall
from rollmesh_gateway.http.dialects.base import function_tool, validated
from rollmesh_gateway.http.dialects.custom_tools import custom_input, custom_tool
from rollmesh_gateway.http.dialects.responses.builtin_tools import BUILTIN_TOOLS
from rollmesh_gateway.http.errors import ApiError, unsupported
from rollmesh_gateway.text.tool_syntax import parse_object

# Agents offer these unasked, and work without them. A provider's other tools are there because the task needs them.
_LEFT_OUT = ("web_search", "image_generation", "tool_search")


class Tool(BaseModel):
    type: str
    name: str = ""
    namespace: str | None = None
    description: str | None = None
    parameters: Json | None = None
    format: Json | None = None
    tools: list[Any] = []
    execution: str | None = None
    environment: Json | None = None


@dataclass(frozen=True, slots=True)
class _Offered:
    tool: Tool
    namespace: str | None
    name: str

    def function(self, shown: str) -> Json:
        tool = self.tool
        if builtin := BUILTIN_TOOLS.get(tool.type):
            return function_tool(shown, builtin.description, builtin.parameters)
        if tool.type == "custom":
            return custom_tool(shown, tool.description, tool.format)
        return function_tool(shown, tool.description, tool.parameters)


@dataclass
class Toolbox:
    _offered: dict[str, _Offered] = field(default_factory=dict)
    """By the name that the model sees."""
    _shown: dict[tuple[str | None, str], str] = field(default_factory=dict)
    """That name, by the agent's namespace and name."""

    def add(self, tools: Sequence[Any], place: str) -> list[str]:
        """Returns the names that the model sees. A tool keeps its own name unless another has it already."""
        found = list(_each(tools, place))
        for offered in sorted(found, key=lambda one: one.namespace is not None):
            if (key := (offered.namespace, offered.name)) not in self._shown:
                taken = offered.name in self._offered
                shown = f"{offered.namespace or 'functions'}__{offered.name}" if taken else offered.name
                if shown in self._offered:
                    raise ApiError(f"{place}: Two tools would have the name `{shown[:100]}`.", param=place)
                self._shown[key], self._offered[shown] = shown, offered
        names = [self.shown_name(offered.name, offered.namespace) for offered in found]
        # Back in the agent's order. A tool that is offered again moves to the end, with its new definition.
        for shown, offered in zip(names, found, strict=True):
            del self._offered[shown]
            self._offered[shown] = offered
        return names

    def functions(self) -> list[Json]:
        return [offered.function(shown) for shown, offered in self._offered.items()]

    def shown_name(self, name: str, namespace: str | None = None) -> str:
        return self._shown.get((namespace or None, name), name)

    def forced_name(self, choice: Any) -> str:
        tool = validated(Tool, choice, "tool_choice")
        is_search = tool.type == "tool_search" and tool.type in self._offered
        return self.shown_name(tool.type if is_search else _own_name(tool, "tool_choice"), tool.namespace)

    def item(self, call: ToolCall) -> Json:
        """A call that fits no other kind of item is a function's, and the agent decides what to do about it."""
        if not (offered := self._offered.get(call.name)):
            return {"type": "function_call", "name": call.name, "arguments": call.arguments}
        kind = offered.tool.type
        named = {"name": offered.name} | ({"namespace": offered.namespace} if offered.namespace else {})
        if kind == "custom":
            return {"type": "custom_tool_call", **named, "input": custom_input(call.arguments)}
        if kind == "tool_search":
            # orjson cannot write the long integers that a model can.
            arguments = orjson.Fragment(json.dumps(parse_object(call.arguments) or {}))
            return {"type": "tool_search_call", "execution": "client", "arguments": arguments}
        if kind in BUILTIN_TOOLS and (fields := BUILTIN_TOOLS[kind].item_fields(call.arguments)):
            return {"type": f"{kind}_call", **fields}
        return {"type": "function_call", **named, "arguments": call.arguments}


def _each(tools: Sequence[Any], where: str, namespace: str | None = None) -> Iterator[_Offered]:
    for number, given in enumerate(tools):
        tool = validated(Tool, given, place := f"{where}.{number}")
        if tool.type == "namespace" and namespace is None:
            yield from _each(tool.tools, f"{place}.tools", _required_name(tool, place))
        elif tool.type == "tool_search" and tool.execution == "client":
            yield _Offered(tool, namespace, tool.type)
        elif not tool.type.startswith(_LEFT_OUT):
            yield _Offered(tool, namespace, _own_name(tool, place))


def _own_name(tool: Tool, place: str) -> str:
    if tool.type in ("function", "custom"):
        return _required_name(tool, place)
    if tool.type not in BUILTIN_TOOLS:
        raise unsupported(f"{place}: A tool of type `{tool.type}`", place)
    if tool.environment and tool.environment.get("type") != "local":
        raise unsupported(f"{place}: A `{tool.type}` tool in the provider's container", place)
    return tool.type


def _required_name(tool: Tool, place: str) -> str:
    if not tool.name:
        raise ApiError(f"{place}.name: Field required.", param=f"{place}.name")
    return tool.name
