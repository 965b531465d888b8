"""Fitting a conversation to what a chat template can express, so that nothing in it is lost."""

import json

from rollmesh.json_types import Json
from rollmesh_gateway.text.tool_syntax import parse_object

_TOOL_INSTRUCTIONS = """\
You can call these tools, each described by a JSON object:
<tools>
{tools}
</tools>

To call a tool, write its name and its arguments in this form:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
The result comes back between <tool_response> tags."""


def for_template(messages: list[Json], *, parse_arguments: bool) -> list[Json]:
    """Messages with the fields that templates read: arguments as objects, and the tool's name on its result."""
    names: dict[str, str] = {}
    fitted = []
    for message in messages:
        message = message | {"content": message["content"] or ""}
        if calls := message.get("tool_calls"):
            names |= {call["id"]: call["function"]["name"] for call in calls}
            if parse_arguments:
                message["tool_calls"] = [call | {"function": _parsed(call["function"])} for call in calls]
        if name := names.get(message.get("tool_call_id", "")):
            message.setdefault("name", name)
        # gpt-oss reads `thinking`, and refuses it beside both content and a call.
        if (reasoning := message.get("reasoning_content")) and not (calls and message["content"]):
            message["thinking"] = reasoning
        fitted.append(message)
    return fitted


def _parsed(function: Json) -> Json:
    arguments = parse_object(function["arguments"].strip() or "{}")
    return function if arguments is None else function | {"arguments": arguments}


def with_tools_as_text(messages: list[Json], tools: list[Json]) -> list[Json]:
    """The fallback: tools in the system prompt, calls in the assistant's text, and results in a user's turn."""
    turns: list[list[Json]] = []
    after_result = False
    for message in messages:
        if after_result and message["role"] in ("tool", "user"):
            turns[-1].append(_as_text(message))
        else:
            turns.append([_as_text(message)])
        after_result = message["role"] == "tool"
    plain = [_joined(turn, "\n") for turn in turns]
    if not tools:
        return plain
    listed = "\n".join(_json(tool["function"]) for tool in tools)
    instructions = {"role": "system", "content": _TOOL_INSTRUCTIONS.format(tools=listed)}
    if plain and plain[0]["role"] == "system":
        return [_joined([plain[0], instructions], "\n\n"), *plain[1:]]
    return [instructions, *plain]


def _as_text(message: Json) -> Json:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if "tool_calls" not in message:
        return message
    blocks = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *blocks]))}


def with_system_as_user(messages: list[Json], *, keep_first: bool) -> list[Json]:
    """For a template that has no place for a system message, or only one at the start."""
    turns: list[list[Json]] = []
    at_start, after_system = keep_first, False
    for message in messages:
        system = message["role"] == "system"
        at_start = at_start and system
        fitted = message | {"role": "user"} if system and not at_start else message
        if (system or after_system) and turns and turns[-1][0]["role"] == fitted["role"]:
            turns[-1].append(fitted)
        else:
            turns.append([fitted])
        after_system = system
    return [_joined(turn, "\n\n") for turn in turns]


def _joined(turn: list[Json], between: str) -> Json:
    return turn[0] if len(turn) == 1 else turn[0] | {"content": between.join(part["content"] for part in turn)}


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
