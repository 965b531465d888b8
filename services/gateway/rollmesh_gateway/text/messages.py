"""Messages and tools in the form that chat templates read, and the fallback for templates that read no tools."""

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
            turns[-1].append(as_text(message))
        else:
            turns.append([as_text(message)])
        after_result = message["role"] == "tool"
    plain = [joined(turn, "\n") for turn in turns]
    if not tools:
        return plain
    listed = "\n".join(_json(tool["function"]) for tool in tools)
    instructions = {"role": "system", "content": _TOOL_INSTRUCTIONS.format(tools=listed)}
    if plain and plain[0]["role"] == "system":
        return [joined([plain[0], instructions], "\n\n"), *plain[1:]]
    return [instructions, *plain]


def as_text(message: Json) -> Json:
    """A message with its tool calls, or its result, written into its text."""
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if "tool_calls" not in message:
        return message
    blocks = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *blocks]))}


def joined(turn: list[Json], between: str) -> Json:
    return turn[0] if len(turn) == 1 else turn[0] | {"content": between.join(part["content"] for part in turn)}


def with_schema_as_text(tool: Json) -> Json:
    """For a template that fails on a tool's schema."""
    function = tool["function"]
    description = f"{function['description']}\nIts parameters, as a JSON schema: {_json(function['parameters'])}"
    plain = {"description": description.lstrip(), "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": function | plain}


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
