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
    given,
    refuse_given,
    validated,
)
from rollmesh_gateway.http.dialects.openai import SAMPLING_OPTIONS, effort_variables
from rollmesh_gateway.http.dialects.responses.items import read_items
from rollmesh_gateway.http.dialects.responses.toolbox import Toolbox
from rollmesh_gateway.http.dialects.vllm_parameters import read_vllm_parameters
from rollmesh_gateway.http.errors import ApiError, unsupported

_LOGPROBS = "message.output_text.logprobs"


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
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    include: list[str] | None = None
    include_reasoning: bool | None = None
    stop: Stops = []


def read_request(raw: Json, toolbox: Toolbox) -> tuple[Body, Request]:
    """The request's messages are the items of its `input` alone, without instructions or an earlier response."""
    refuse_given(raw, "background", "conversation", "prompt", "top_logprobs", "moderation")
    body = validated(Body, raw)
    if _LOGPROBS in (body.include or ()):
        raise unsupported(f"`{_LOGPROBS}` in `include`", "include")
    if body.include_reasoning is False:
        raise unsupported("`include_reasoning: false`", "include_reasoning")
    effort = reasoning.get("effort") if isinstance(reasoning := raw.get("reasoning"), dict) else None
    text_format = (body.text and body.text.format) or _Format()
    toolbox.add(body.tools or [], "tools")
    messages = read_items(body.input, toolbox)
    request = Request(
        model=body.model or "",
        messages=messages,
        tools=toolbox.functions(),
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
        choose_tool(request, "required", toolbox.forced_name(body.tool_choice))
    return body, request


def _hosted_options(raw: Json, text_format: _Format) -> Json:
    options = given(raw, *SAMPLING_OPTIONS)
    if text_format.type == "json_object":
        options["response_format"] = {"type": "json_object"}
    elif text_format.type == "json_schema":
        schema = {"name": "response"} | given(raw["text"]["format"], "name", "description", "schema", "strict")
        options["response_format"] = {"type": "json_schema", "json_schema": schema}
    return options
