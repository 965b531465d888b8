"""The user's Job template. A task is only ever data to it.

Jinja writes a marker in place of each value. The text is parsed as YAML with the markers in it, and only then are they
replaced, inside the scalars where they stand. So no value can add a key, an item or a document.
"""

import json
import re
import secrets
from pathlib import Path
from typing import Any

import jinja2
import yaml

from rollmesh.errors import UsageError, describe
from rollmesh.json_types import Json

# Kubernetes expands $(NAME) under these keys, and turns $$ into $.
_EXPANDED = {"value", "command", "args"}


class _Quoted(str):
    """A string in JSON's spelling. Where it is a whole unquoted scalar, YAML would take the quotes off."""


class _Jinja(jinja2.Environment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # A task's field may be called `items` or `values`.
        return self.getitem(obj, attribute)


def literal(text: str) -> str:
    """Text that a container gets as it is, in a command or a variable."""
    return text.replace("$", "$$")


class JobTemplate:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._marker = re.compile(f"\ue000{secrets.randbits(64)}\ue001(\\d+)\ue002")
        self._values: list[str] = []
        jinja = _Jinja(undefined=jinja2.StrictUndefined, finalize=jinja2.pass_context(lambda _, it: self._mark(it)))
        jinja.filters["yaml_escape"] = lambda value: _Quoted(json.dumps(self._expand(str(value))))
        jinja.filters["tojson"] = _to_json
        try:
            self._template = jinja.from_string(file.read_text(errors="replace"))
        except OSError as error:
            raise UsageError(f"agent.job_template: {file}: {error.strerror}") from None
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"{file} line {error.lineno}: not a valid template ({error.message})") from None

    def render(self, task: Json, job_name: str) -> Json:
        self._values = []
        try:
            text = self._template.render(input=task, task=task, job_name=job_name)
        except Exception as error:
            fields = ", ".join(task) or "none"
            raise UsageError(f"{self._file}: {describe(error)}. The fields that the agent may see: {fields}") from None
        try:
            loader = yaml.SafeLoader(text)
            root = loader.get_single_node()
            job = root and loader.construct_document(self._filled(root, "", set()))
        except yaml.YAMLError as error:
            raise UsageError(f"{self._file}: not one valid YAML document ({describe(error)})") from None
        if not isinstance(job, dict) or job.get("kind") != "Job":
            raise UsageError(f"{self._file}: expected a manifest with `kind: Job`")
        return job

    def _mark(self, value: Any) -> Any:
        if isinstance(value, int | float | jinja2.Undefined):
            return value
        # What a macro or a block gives has markers in it already.
        self._values.append(value if isinstance(value, _Quoted) else self._expand(str(value)))
        return self._marker.pattern.replace("(\\d+)", str(len(self._values) - 1))

    def _expand(self, text: str) -> str:
        return self._marker.sub(lambda match: self._values[int(match[1])], text)

    def _filled(self, node: yaml.Node, key: str, seen: set[yaml.Node]) -> yaml.Node:
        if isinstance(node, yaml.ScalarNode):
            return yaml.ScalarNode(node.tag, self._text(node, key))
        # An alias is the same node again, and is filled in only once.
        if node not in seen:
            seen.add(node)
            if isinstance(node, yaml.SequenceNode):
                node.value = [self._filled(item, key, seen) for item in node.value]
            else:
                node.value = [(name, self._filled(value, self._key(name), seen)) for name, value in node.value]
        return node

    def _key(self, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode) or self._marker.search(node.value):
            raise UsageError(f"{self._file}: an expression may give a value, but not a key")
        return str(node.value)

    def _text(self, node: yaml.ScalarNode, key: str) -> str:
        def value_of(match: re.Match[str]) -> str:
            value = self._values[int(match[1])]
            if isinstance(value, _Quoted) and not node.style and match[0] == node.value:
                value = json.loads(value)
            if "\0" in value:
                raise UsageError(f"{self._file}: `{key}` would hold a NUL character, which a container cannot take")
            return literal(value) if key in _EXPANDED else value

        return self._marker.sub(value_of, node.value)


def _to_json(value: Any, indent: int | None = None) -> Any:
    if isinstance(value, jinja2.Undefined):
        return value
    text = json.dumps(value, indent=indent)
    return _Quoted(text) if isinstance(value, str) else text
