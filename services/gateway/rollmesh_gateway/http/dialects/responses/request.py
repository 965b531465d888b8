"""Reading a request to OpenAI's Responses."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from rollmesh.json_types import Json
from rollmesh_gateway.calls.types import Request
from rollmesh_gateway.http.dialects.base import (
    ModelName,
    Stops,
    TokenLimit,
    choose_tool,
    function_tool,
    given,
    refuse_given,
    text_of,
    validated,
)
from rollmesh_gateway.http.dialects.conversation import assistant_message, system_message, tool_call
from rollmesh_gateway.http.dialects.openai import SAMPLING_OPTIONS, effort_variables
from rollmesh_gateway.http.dialects.vllm_parameters import read_vllm_parameters
from rollmesh_gateway.http.errors import ApiError, unsupported

_LOGPROBS = "message.output_text.logprobs"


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
    call_id: str | None = None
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
    include: list[str] | None = None
    include_reasoning: bool | None = None
    stop: Stops = []


def read_request(raw: Json) -> tuple[Body, Request]:
    """The request's messages are the items of its `input` alone, without instructions or an earlier response."""
    refuse_given(raw, "background", "conversation", "prompt", "top_logprobs", "moderation")
    body = validated(Body, raw)
    if _LOGPROBS in (body.include or ()):
        raise unsupported(f"`{_LOGPROBS}` in `include`", "include")
    if body.include_reasoning is False:
        raise unsupported("`include_reasoning: false`", "include_reasoning")
    effort = reasoning.get("effort") if isinstance(reasoning := raw.get("reasoning"), dict) else None
    text_format = (body.text and body.text.format) or _Format()
    request = Request(
        model=body.model or "",
        messages=_conversation(body.input),
        tools=[_tool(tool, f"tools.{number}") for number, tool in enumerate(body.tools or ())],
        parallel_tool_calls=body.parallel_tool_calls is not False,
        json_schema=None if text_format.type == "text" else text_format.definition or {"type": "object"},
        stream=bool(body.stream),
        max_tokens=body.max_output_tokens,
        stop=[stop for stop in body.stop if stop],
        template_kwargs=effort_variables(effort),
        hosted_options=_hosted_options(raw, text_format) | ({"reasoning_effort": effort} if effort else {}),
    )
    read_vllm_parameters(raw, request)
    if not request.messages and not body.previous_response_id:
        raise ApiError("input: Field required.", param="input")
    if body.tool_choice in (None, "auto", "none", "required"):
        choose_tool(request, body.tool_choice or "auto")
    else:
        named = _tool(validated(_Tool, body.tool_choice, "tool_choice"), "tool_choice")
        choose_tool(request, "required", named["function"]["name"])
    return body, request


def _hosted_options(raw: Json, text_format: _Format) -> Json:
    options = given(raw, *SAMPLING_OPTIONS)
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
    return [message for number, item in enumerate(items) if (message := _message(item, f"input.{number}"))]


def _message(item: Any, place: str) -> Json | None:
    match validated(_Item, item, place).type:
        case "message":
            message = validated(_Message, item, place)
            if message.role in ("system", "developer"):
                return system_message(message.content, f"{place}.content")
            return {"role": message.role, "content": text_of(message.content, f"{place}.content")}
        case "reasoning":
            reasoning = validated(_Reasoning, item, place)
            text = text_of(reasoning.content or reasoning.summary, f"{place}.content")
            return assistant_message(reasoning=text) if text else None
        case "function_call":
            call = validated(_FunctionCall, item, place)
            return assistant_message(calls=[tool_call(call.call_id, call.name, call.arguments)])
        case "function_call_output":
            result = validated(_FunctionOutput, item, place)
            text = text_of(result.output, f"{place}.output")
            return {"role": "tool", "content": text, "tool_call_id": result.call_id or ""}
        case other:
            raise unsupported(f"{place}: An item of type `{other}`", place)
