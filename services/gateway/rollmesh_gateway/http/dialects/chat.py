"""OpenAI's chat completions."""

from typing import Any, Literal

import orjson
from pydantic import BaseModel, Field

from rollmesh.json_types import Json
from rollmesh_gateway.calls.types import Choice, Delta, ToolCall
from rollmesh_gateway.http.dialects.base import (
    TokenLimit,
    TopLogprobs,
    choose_tool,
    function_tool,
    given,
    refuse_given,
    text_of,
    validated,
)
from rollmesh_gateway.http.dialects.openai import ChoicesBody, ChoicesDialect
from rollmesh_gateway.http.errors import ApiError, unsupported

_HOSTED_OPTIONS = (
    *("temperature", "top_p", "frequency_penalty", "presence_penalty", "logit_bias", "seed"),
    *("max_completion_tokens", "reasoning_effort", "verbosity", "response_format", "chat_template_kwargs"),
)


class _CalledFunction(BaseModel):
    name: str
    arguments: Any = None


class _ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] | None = None
    function: _CalledFunction


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    audio: Any = None
    function_call: Any = None


class _Function(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None


class _Tool(BaseModel):
    type: str = "function"
    function: _Function | None = None


class _Schema(BaseModel):
    definition: Json = Field(default={}, alias="schema")


class _ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _Body(ChoicesBody):
    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: TokenLimit | None = None
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    response_format: _ResponseFormat | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    modalities: list[str] | None = None
    chat_template_kwargs: dict[str, bool | int | str | None] | None = None
    continue_final_message: bool | None = None


class ChatCompletions(ChoicesDialect):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, raw: Json) -> None:
        refuse_given(raw, "audio", "functions", "function_call", "web_search_options")
        body = validated(_Body, raw)
        if other := set(body.modalities or ()) - {"text"}:
            raise unsupported(f"The modality `{min(other)}`", "modalities")
        super().__init__(body)
        request = self.request
        request.messages = [_message(message, f"messages.{number}") for number, message in enumerate(body.messages)]
        request.continues = bool(body.continue_final_message) and request.messages[-1]["role"] == "assistant"
        request.tools = [_tool(tool, f"tools.{number}") for number, tool in enumerate(body.tools or ())]
        choose_tool(request, *_tool_choice(body.tool_choice))
        request.parallel_tool_calls = body.parallel_tool_calls is not False
        request.json_schema = _schema(body.response_format)
        request.max_tokens = body.max_completion_tokens or body.max_tokens
        request.top_logprobs = (body.top_logprobs or 0) if body.logprobs else None
        request.template_kwargs = body.chat_template_kwargs or {}
        request.hosted_options = given(raw, *_HOSTED_OPTIONS)

    def _whole_choice(self, choice: Choice) -> Json:
        return {"message": choice.message()} | self._logprobs(choice.shown_logprobs)

    def _first_part(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _next_part(self, delta: Delta) -> Json:
        texts = {"reasoning_content": delta.reasoning, "content": delta.content}
        return {"delta": {name: text for name, text in texts.items() if text}} | self._logprobs(delta.shown_logprobs)

    def _last_parts(self, choice: Choice) -> list[Json]:
        calls = [{"index": number} | call.as_json() for number, call in enumerate(choice.tool_calls)]
        return [*({"delta": {"tool_calls": [call]}} for call in calls), {"delta": {}}]

    def _logprobs(self, shown: list[Json]) -> Json:
        return {} if self.request.top_logprobs is None else {"logprobs": {"content": shown, "refusal": None}}


def _message(message: _Message, place: str) -> Json:
    if message.audio or message.function_call:
        raise unsupported(f"{place}: `{'audio' if message.audio else 'function_call'}`", place)
    role = "system" if message.role == "developer" else message.role
    plain: Json = {"role": role, "content": text_of(message.content or message.refusal, f"{place}.content")}
    if message.name:
        plain["name"] = message.name
    if role == "tool":
        plain["tool_call_id"] = message.tool_call_id or ""
    if role == "assistant" and (reasoning := message.reasoning_content or message.reasoning):
        plain["reasoning_content"] = reasoning
    if role == "assistant" and message.tool_calls:
        plain["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
    return plain


def _tool_call(call: _ToolCall) -> Json:
    arguments = call.function.arguments
    text = arguments if isinstance(arguments, str) else orjson.dumps(arguments or {}).decode()
    return ToolCall(call.id or "", call.function.name, text).as_json()


def _tool(tool: _Tool, place: str) -> Json:
    if tool.type != "function":
        raise unsupported(f"{place}: A tool of type `{tool.type}`", place)
    if not tool.function:
        raise ApiError(f"{place}.function: Field required.", param=f"{place}.function")
    return function_tool(tool.function.name, tool.function.description, tool.function.parameters)


def _tool_choice(choice: Any) -> tuple[Literal["auto", "none", "required"], str | None]:
    if choice in (None, "auto", "none", "required"):
        return choice or "auto", None
    named = validated(_Tool, choice, "tool_choice")
    return "required", _tool(named, "tool_choice")["function"]["name"]


def _schema(response_format: _ResponseFormat | None) -> Json | None:
    if not response_format or response_format.type == "text":
        return None
    if response_format.type == "json_object":
        return {"type": "object"}
    if not response_format.json_schema:
        raise ApiError("response_format.json_schema: Field required.", param="response_format.json_schema")
    return response_format.json_schema.definition or {"type": "object"}
