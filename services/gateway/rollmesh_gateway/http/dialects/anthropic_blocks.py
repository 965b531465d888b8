"""Anthropic's system prompt and content blocks, as messages in OpenAI's chat form."""

from itertools import groupby
from typing import Any, Literal

from pydantic import BaseModel

from rollmesh.json_types import Json
from rollmesh_gateway.http.dialects.base import part_text, text_of, validated
from rollmesh_gateway.http.dialects.conversation import assistant_message, canonical, system_message, tool_call


class AnthropicMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Any
    clear_at: Literal["next_user_message", "never"] | None = None


class _Thinking(BaseModel):
    thinking: str


class _ToolUse(BaseModel):
    id: str
    name: str
    input: Json


class _ToolResult(BaseModel):
    tool_use_id: str
    content: Any = None
    is_error: bool | None = None
    status: str | None = None


def read_conversation(system: Any, given: list[AnthropicMessage]) -> list[Json]:
    messages = [system_message(system, "system")]
    last_user = max((number for number, message in enumerate(given) if message.role == "user"), default=0)
    for number, message in enumerate(given):
        place = f"messages.{number}.content"
        if message.role == "system":
            if message.clear_at != "next_user_message" or number >= last_user:
                messages.append(system_message(message.content, place))
        elif isinstance(message.content, list) and message.content:
            blocks = [(block, f"{place}.{position}") for position, block in enumerate(message.content)]
            messages += [_reply(blocks)] if message.role == "assistant" else _results_and_texts(blocks)
        else:
            messages.append({"role": message.role, "content": text_of(message.content, place)})
    return canonical(messages, "messages")


def _kind(block: Any) -> Any:
    return block.get("type") if isinstance(block, dict) else None


def _reply(blocks: list[tuple[Any, str]]) -> Json:
    texts, thoughts, calls = [], [], []
    for block, place in blocks:
        if _kind(block) == "thinking":
            thoughts.append(validated(_Thinking, block, place).thinking)
        elif _kind(block) == "tool_use":
            use = validated(_ToolUse, block, place)
            calls.append(tool_call(use.id, use.name, use.input))
        elif _kind(block) != "redacted_thinking":
            texts.append(part_text(block, place))
    return assistant_message("\n".join(texts), "\n".join(filter(None, thoughts)), calls)


def _results_and_texts(blocks: list[tuple[Any, str]]) -> list[Json]:
    messages = []
    for are_results, run in groupby(blocks, lambda placed: _kind(placed[0]) == "tool_result"):
        if are_results:
            messages += [_result(block, place) for block, place in run]
        else:
            messages.append({"role": "user", "content": "\n".join(part_text(block, place) for block, place in run)})
    return messages


def _result(block: Any, place: str) -> Json:
    result = validated(_ToolResult, block, place)
    content = [*map(_named_if_a_tool, result.content)] if isinstance(result.content, list) else result.content
    text = text_of(content, f"{place}.content")
    failed = result.is_error or result.status == "failed"
    text = f"Error: {text}" if failed and not text.lower().startswith("error") else text
    return {"role": "tool", "content": text, "tool_call_id": result.tool_use_id}


def _named_if_a_tool(block: Any) -> Any:
    """A client's search for tools answers with references. The prompt describes every tool, so a name is enough."""
    return {"type": "text", "text": block.get("tool_name")} if _kind(block) == "tool_reference" else block
