"""The JSON schema that enforces a request's response format and tool choice."""

from typing import Any

from rollmesh.json_types import Json
from rollmesh_gateway.calls.types import Request


def schema_for(request: Request) -> Json | None:
    """None if the model is free. Under a schema, a tool call is a bare `{"name", "arguments"}` object."""
    forced = request.tool_choice == "required"
    if not request.tools or request.tool_choice == "none" or (not forced and request.json_schema is None):
        return request.json_schema
    functions = [tool["function"] for tool in request.tools]
    functions = [function for function in functions if request.required_tool in (None, function["name"])]
    parts = {f"tool{i}": {"type": "object"} | function.get("parameters", {}) for i, function in enumerate(functions)}
    options = [_call(function["name"], part) for function, part in zip(functions, parts, strict=True)]
    if not forced:
        parts["answer"] = request.json_schema
        options.append({"$ref": "#/$defs/answer"})
    return {"anyOf": options, "$defs": {name: _moved(part, f"#/$defs/{name}") for name, part in parts.items()}}


def _call(name: str, parameters: str) -> Json:
    return {
        "type": "object",
        "properties": {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/{parameters}"}},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _moved(schema: Any, root: str) -> Any:
    """A schema whose references to its own parts still hold when it is placed at `root`."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    reference = schema.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        moved["$ref"] = root + reference[1:]
    return moved
