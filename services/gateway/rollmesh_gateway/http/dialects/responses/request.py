"""Reading a request to OpenAI's Responses."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from rollmesh.json_types import Json
from rollmesh_gateway.calls.types import Request, ToolCall
from rollmesh_gateway.http.dialects.base import (
    ModelName,
    TokenLimit,
    choose_tool,
    function_tool,
    given,
    refuse_given,
    text_of,
    validated,
)
from rollmesh_gateway.http.errors import ApiError, unsupported


class _Item(BaseModel):
    type: str = "message"


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any


class _Reasoning(BaseModel):
    content: Any = None
    summary: Any = None


class _FunctionCall(BaseModel):
    call_id: str
    name: str
    arguments: str


class _FunctionOutput(BaseModel):
    call_id: str
    output: Any


class _Tool(BaseModel):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: Json | None = Field(default=None, alias="schema")


class _Text(BaseModel):
    format: _Format | None = None


class Body(BaseModel):
    model: ModelName | None = None
    input: Any = None
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: TokenLimit | None = None
    stream: bool | None = None
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None


def read_request(raw: Json) -> tuple[Body, Request]:
    """The request's messages are its `input` alone, without instructions or an earlier response."""
    refuse_given(raw, "background", "conversation", "prompt", "top_logprobs")
    body = validated(Body, raw)
    text_format = (body.text and body.text.format) or _Format()
    request = Request(
        model=body.model or "",
        messages=_conversation(body.input),
        tools=[_tool(tool, f"tools.{number}") for number, tool in enumerate(body.tools or ())],
        parallel_tool_calls=body.parallel_tool_calls is not False,
        json_schema=None if text_format.type == "text" else text_format.definition or {"type": "object"},
        stream=bool(body.stream),
        max_tokens=body.max_output_tokens,
        hosted_options=_hosted_options(raw, text_format),
    )
    if not request.messages and not body.previous_response_id:
        raise ApiError("input: Field required.", param="input")
    if body.tool_choice in (None, "auto", "none", "required"):
        choose_tool(request, body.tool_choice or "auto")
    else:
        named = _tool(validated(_Tool, body.tool_choice, "tool_choice"), "tool_choice")
        choose_tool(request, "required", named["function"]["name"])
    return body, request


def _hosted_options(raw: Json, text_format: _Format) -> Json:
    options = given(raw, "temperature", "top_p")
    if isinstance(reasoning := raw.get("reasoning"), dict) and reasoning.get("effort"):
        options["reasoning_effort"] = reasoning["effort"]
    if text_format.type == "json_object":
        options["response_format"] = {"type": "json_object"}
    elif text_format.type == "json_schema":
        schema = {"name": "response"} | given(raw["text"]["format"], "name", "description", "schema", "strict")
        options["response_format"] = {"type": "json_schema", "json_schema": schema}
    return options


def _tool(tool: _Tool, place: str) -> Json:
    if tool.type != "function":
        raise unsupported(f"{place}: A tool of type `{tool.type}`", place)
    if not tool.name:
        raise ApiError(f"{place}.name: Field required.", param=f"{place}.name")
    return function_tool(tool.name, tool.description, tool.parameters)


def _conversation(items: Any) -> list[Json]:
    if not isinstance(items, list):
        return [] if items is None else [{"role": "user", "content": text_of(items, "input")}]
    messages: list[Json] = []
    for number, item in enumerate(items):
        _add_item(messages, item, f"input.{number}")
    return messages


def _add_item(messages: list[Json], item: Any, place: str) -> None:
    match validated(_Item, item, place).type:
        case "message":
            message = validated(_Message, item, place)
            text = text_of(message.content, f"{place}.content")
            if message.role == "assistant":
                _assistant_turn(messages, without="content")["content"] = text
            else:
                messages.append({"role": "user" if message.role == "user" else "system", "content": text})
        case "reasoning":
            reasoning = validated(_Reasoning, item, place)
            if text := text_of(reasoning.content or reasoning.summary, f"{place}.content"):
                messages.append({"role": "assistant", "content": "", "reasoning_content": text})
        case "function_call":
            call = validated(_FunctionCall, item, place)
            calls = _assistant_turn(messages).setdefault("tool_calls", [])
            calls.append(ToolCall(call.call_id, call.name, call.arguments).as_json())
        case "function_call_output":
            result = validated(_FunctionOutput, item, place)
            text = text_of(result.output, f"{place}.output")
            messages.append({"role": "tool", "content": text, "tool_call_id": result.call_id})
        case other:
            raise unsupported(f"{place}: An item of type `{other}`", place)


def _assistant_turn(messages: list[Json], without: str = "") -> Json:
    """One reply comes back as several items: its reasoning, its text, and each call."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(without):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]
