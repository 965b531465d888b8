"""The tools that OpenAI defines and the agent runs. The model sees each as a function."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from rollmesh.json_types import Json
from rollmesh_gateway.text.tool_syntax import parse_object

_STRING, _INTEGER = {"type": "string"}, {"type": "integer"}
_STRINGS = {"type": "array", "items": _STRING}
_Count = Annotated[int, Field(ge=0, lt=2**63)]


class _Arguments(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class _Shell(_Arguments):
    commands: list[str]
    timeout_ms: _Count | None = None
    max_output_length: _Count | None = None


class _LocalShell(_Arguments):
    command: list[str]
    working_directory: str | None = None
    timeout_ms: _Count | None = None
    env: dict[str, str] | None = None


class _Patch(_Arguments):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str | None = None

    @model_validator(mode="after")
    def _has_its_diff(self) -> Self:
        if self.diff is None and self.type != "delete_file":
            raise ValueError("a diff is required")
        return self


@dataclass(frozen=True)
class BuiltinTool:
    description: str
    properties: Json
    arguments: type[_Arguments]
    holder: str
    """The field of the call's item that holds the arguments."""
    implied: Json = field(default_factory=dict)
    """What that field must have even if the model does not write it."""

    @property
    def parameters(self) -> Json:
        required = [name for name, one in self.arguments.model_fields.items() if one.is_required()]
        return {"type": "object", "properties": self.properties, "required": required}

    def item_fields(self, arguments: str) -> Json | None:
        """None if the item cannot hold what the model wrote."""
        written = parse_object(arguments) or {}
        try:
            self.arguments.model_validate(written)
        except ValidationError:
            return None
        return {self.holder: self.implied | {name: value for name, value in written.items() if value is not None}}

    def written(self, held: Json) -> Json:
        """The arguments without what we or an SDK filled in. SDKs reorder them, so they get the schema's order."""
        ordered = dict.fromkeys(self.properties) | held
        return {name: value for name, value in ordered.items() if value not in (None, self.implied.get(name))}


BUILTIN_TOOLS = {
    "shell": BuiltinTool(
        "Runs shell commands, one after the other, and returns their output.",
        {"commands": _STRINGS, "timeout_ms": _INTEGER, "max_output_length": _INTEGER},
        _Shell,
        "action",
    ),
    "local_shell": BuiltinTool(
        'Runs a program and returns its output. Give it with its arguments, such as ["bash", "-c", "ls"].',
        {"command": _STRINGS, "working_directory": _STRING, "timeout_ms": _INTEGER},
        _LocalShell,
        "action",
        {"type": "exec", "env": {}},
    ),
    "apply_patch": BuiltinTool(
        "Creates, updates or deletes a file. To create one, `diff` is its lines, each after a `+`. To update one, "
        "`diff` is hunks that each start with a line of `@@`, followed by lines that start with a space (context), "
        "`-` (removed) or `+` (added).",
        {"type": _STRING | {"enum": ["create_file", "update_file", "delete_file"]}, "path": _STRING, "diff": _STRING},
        _Patch,
        "operation",
    ),
}


class ShellResult(BaseModel):
    stdout: str = ""
    stderr: str = ""
    outcome: dict[str, Any] = {}

    def text(self) -> str:
        timed_out = self.outcome.get("type") == "timeout"
        ending = "Timed out." if timed_out else f"Exit code: {self.outcome.get('exit_code', 'unknown')}"
        return "\n".join(filter(None, [self.stdout.removesuffix("\n"), self.stderr.removesuffix("\n"), ending]))
