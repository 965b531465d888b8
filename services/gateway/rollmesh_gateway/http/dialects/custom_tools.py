"""OpenAI's custom tools, which take free text. Templates know only functions, so the text is a function's `input`."""

import json

from rollmesh.json_types import Json
from rollmesh_gateway.http.dialects.base import function_tool
from rollmesh_gateway.text.tool_syntax import parse_object


def custom_tool(name: str, description: str | None, grammar: Json | None) -> Json:
    """A grammar is described to the model, and not enforced."""
    text: Json = {"type": "string"}
    if grammar and isinstance(definition := grammar.get("definition"), str):
        syntax = "regular expression" if grammar.get("syntax") == "regex" else "Lark grammar"
        text["description"] = f"Text that fits this {syntax}:\n{definition.strip()}"
    return function_tool(name, description, {"type": "object", "properties": {"input": text}, "required": ["input"]})


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """Arguments of any other shape are passed on as they are, for the agent's tool to complain of."""
    text = (parse_object(arguments) or {}).get("input")
    return text if isinstance(text, str) else arguments
