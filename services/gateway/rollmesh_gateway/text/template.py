"""A chat template, run as transformers runs it, and what it turns out to be able to express."""

import json
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from rollmesh.json_types import Json

_QUESTION = {"role": "user", "content": "probe_question"}
_ANSWER = {"role": "assistant", "content": "probe_answer"}
_SYSTEM = {"role": "system", "content": "probe_system"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "probe_tool", "parameters": _PARAMETERS}}


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for supervised training, and adds nothing to it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` would otherwise raise and catch an AttributeError, which is most of a template's time.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        # Most of the rest is the sandbox's checks, which what belongs to the template itself always passes.
        if type(obj) in (LoopContext, Namespace) and not attribute.startswith("_") and hasattr(obj, attribute):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


_DICT_ATTRIBUTES = frozenset(dir(dict))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    def __init__(self, source: str, variables: Json) -> None:
        self.source = source
        environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        self._template = environment.from_string(source)
        self._variables = variables

    def render(self, messages: list[Json], tools: list[Json], variables: Json, *, reply: bool = True) -> str:
        conversation = {"messages": messages, "tools": tools or None, "add_generation_prompt": reply}
        return self._template.render(self._variables | variables | conversation)

    def plain_conversation(self) -> str:
        """Two turns with no tools. It raises if the template cannot render even that."""
        system = [_SYSTEM] if self.takes_system else []
        return self.render([*system, _QUESTION, _ANSWER, _QUESTION], [], {})

    def after_reply(self) -> str:
        """What follows the text of the assistant's last turn."""
        return self._try([_QUESTION, _ANSWER], [], reply=False).partition(_ANSWER["content"])[2]

    @cached_property
    def takes_system(self) -> bool:
        return _SYSTEM["content"] in self._try([_SYSTEM, _QUESTION], [])

    @cached_property
    def takes_late_system(self) -> bool:
        return self._try([_SYSTEM, _QUESTION, _ANSWER, _SYSTEM, _QUESTION], []).count(_SYSTEM["content"]) == 2

    @cached_property
    def takes_tools(self) -> bool:
        """Whether tools, calls of them and their results all reach the prompt."""
        return self._shows_tool_use({"key": "probe_argument"}) or self.wants_arguments_as_text

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        as_object = {"key": "probe_argument"}
        return not self._shows_tool_use(as_object) and self._shows_tool_use(json.dumps(as_object))

    def _shows_tool_use(self, arguments: Json | str) -> bool:
        call = {"id": "probe0001", "type": "function", "function": {"name": "probe", "arguments": arguments}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": call["id"], "name": "probe", "content": "probe_result"}
        text = self._try([_QUESTION, calling, result], [_TOOL])
        return all(part in text for part in ("probe_tool", "probe_argument", "probe_result"))

    def _try(self, messages: list[Json], tools: list[Json], *, reply: bool = True) -> str:
        try:
            return self.render(messages, tools, {}, reply=reply)
        except Exception:  # a template refuses by raising anything at all
            return ""
