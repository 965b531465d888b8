"""The config's Jinja templates. A task is only ever data to them, never a template itself."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2

from rollmesh.errors import UsageError


class _Jinja(jinja2.Environment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # A task's field may be called `items` or `values`.
        return self.getitem(obj, attribute)


def _as_text(value: Any) -> Any:
    return value if isinstance(value, str | jinja2.Undefined) else json.dumps(value, ensure_ascii=False)


_JINJA = _Jinja(undefined=jinja2.StrictUndefined, finalize=_as_text, keep_trailing_newline=True)


@cache
def compiled(key: str, text: str) -> jinja2.Template:
    try:
        return _JINJA.from_string(text)
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(f"{key}: not a valid template ({error.message})") from None


def render(key: str, text: str, task: Mapping[str, Any], fields_are: str = "The task's fields") -> str:
    template = compiled(key, text)
    try:
        rendered = template.render(task=task)
    except Exception as error:
        raise UsageError(f"{key}: {error}. {fields_are}: {', '.join(task) or 'none'}") from None
    if "\0" in rendered:
        raise UsageError(f"{key}: the value holds a NUL character, which no variable or path can")
    return rendered
