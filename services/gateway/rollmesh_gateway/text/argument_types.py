"""The value of an argument that was written without quotes, so that `5` may be a number or a string."""

import ast
import json
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

from rollmesh.json_types import Json

WritesAs = Callable[[Any, str], bool]

_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_JSON_TYPES = ("string", *_TYPES.values())
# A schema may refer to itself, or to one part many times over.
_MOST_STEPS = 1000


def argument_value(text: str, name: str, parameters: Json, writes_as: WritesAs) -> Any:
    """The schema decides. Where it allows both readings, the text is a string unless the template spells a value so."""
    value = _decoded(text)
    if isinstance(value, str):
        return text
    for exactly in (True, False):
        as_value, as_text = (_SchemaCheck(parameters, exactly).allows({name: one}) for one in (value, text))
        if as_value != as_text:
            return value if as_value else text
        if as_value:
            return value if writes_as(value, text) else text
    return value


def _decoded(text: str) -> Any:
    """Some templates spell values as Python does. What spells no JSON value stays a string."""
    for decode in (partial(json.loads, strict=False), _python_literal):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = decode(text.strip())
            if json.loads(json.dumps(value, allow_nan=False)) == value:
                return value
    return text


def _python_literal(text: str) -> Any:
    if text not in ("None", "True", "False") and not text.startswith(("[", "{")):
        raise ValueError(text)
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)


class _SchemaCheck:
    """Looks only at what tells a string from another value.

    A full validator would run the agent's regular expressions and fetch its references, and would make a string of an
    object that merely lacks a field.
    """

    def __init__(self, root: Json, exactly: bool) -> None:
        """Unless `exactly`, an enum stands for the types of its members."""
        self._root = root
        self._exactly = exactly
        self._steps = _MOST_STEPS

    def allows(self, arguments: Json) -> bool:
        try:
            return self._fits(arguments, self._root, top=True)
        except RecursionError:
            return True

    def _fits(self, value: Any, schema: Any, top: bool = False) -> bool:
        self._steps -= 1
        if not isinstance(schema, dict) or self._steps < 0:
            return schema is not False
        if value is None and schema.get("nullable") is True:
            return True
        if not (self._properties_fit(value, schema) if top else self._own_keywords_fit(value, schema)):
            return False
        for keyword in ("anyOf", "oneOf"):
            options = _listed(schema.get(keyword))
            if top:
                # An option that does not mention the argument says nothing of its type.
                options = [option for option in options if self._mentions(option, value)]
            if options and not any(self._fits(value, option, top) for option in options):
                return False
        return all(self._fits(value, part, top) for part in [*_listed(schema.get("allOf")), self._target(schema)])

    def _properties_fit(self, arguments: Json, schema: Json) -> bool:
        properties, others = _mapping(schema.get("properties")), _mapping(schema.get("additionalProperties"))
        return all(self._fits(value, properties.get(name, others)) for name, value in arguments.items())

    def _mentions(self, option: Any, arguments: Json) -> bool:
        parts = (_mapping(option), _mapping(self._target(_mapping(option))))
        return any(name in _mapping(part.get("properties")) for part in parts for name in arguments)

    def _own_keywords_fit(self, value: Any, schema: Json) -> bool:
        named = [str(name).lower() for name in _listed(schema.get("type")) or [schema.get("type")]]
        types = [name for name in named if name in _JSON_TYPES]
        if types and not _type_names(value) & set(types):
            return False
        members = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
        alike = [member for member in members if _type_names(member) & _type_names(value)]
        return not members or (value in alike if self._exactly else bool(alike))

    def _target(self, schema: Json) -> Any:
        reference = schema.get("$ref")
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            steps = {str(index): item for index, item in enumerate(_listed(target))} or _mapping(target)
            target = steps.get(step.replace("~1", "/").replace("~0", "~"))
        return target


def _type_names(value: Any) -> set[str]:
    name = _TYPES.get(type(value), "string")
    return {"integer", "number"} if name == "integer" or (name == "number" and value.is_integer()) else {name}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}
