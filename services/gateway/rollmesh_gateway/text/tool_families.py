"""Choosing the syntax of a model's tool calls. Most families are read by the `renderers` package."""

import logging
from collections.abc import Sequence
from typing import Any

from rollmesh.config.model import ModelConfig
from rollmesh.errors import UsageError, describe, needs_extra
from rollmesh.json_types import Json
from rollmesh_gateway.text.template import ChatTemplate
from rollmesh_gateway.text.tokenizer import Tokenizer
from rollmesh_gateway.text.tool_syntax import BareJson, Hermes, Parsed, Syntax, written_call

log = logging.getLogger(__name__)

_BUILT_IN: dict[str, Syntax] = {"hermes": Hermes(), "qwen3": Hermes(), "llama-3": BareJson()}
# The first family whose marks are all in a chat template is taken to be its own.
_MARKS = [
    ("qwen3.5", ["<tool_call>", "<function="]),
    ("glm-4.5", ["<arg_key>", "<|observation|>"]),
    ("laguna-xs.2", ["<arg_key>", "<assistant>"]),
    ("minimax-m2", ["<minimax:tool_call>"]),
    ("kimi-k2", ["<|tool_calls_section_begin|>"]),
    ("deepseek-v3", ["<｜tool▁calls▁begin｜>"]),  # noqa: RUF001
    ("gpt-oss", ["<|channel|>", "<|call|>"]),
    ("gemma4", ["<|tool_call>"]),
    ("inkling", ["<|content_invoke_tool_json|>"]),
    ("hermes", ["<tool_call>", '"arguments"']),
    ("hermes", ["<tool_call>", '\\"arguments\\"']),
    ("llama-3", ["<|start_header_id|>", '"parameters"']),
]
# In these families a reply is reasoning, then content, then calls, so its content can be streamed.
_OPENERS = {
    "qwen3": "<tool_call>",
    "glm": "<tool_call>",
    "nemotron": "<tool_call>",
    "laguna": "<tool_call>",
    "minimax": "<minimax:tool_call>",
    "kimi": "<|tool_calls_section_begin|>",
    "deepseek-v3": "<｜tool▁calls▁begin｜>",  # noqa: RUF001
}


class RendererSyntax:
    def __init__(self, family: str, tokenizer: Any) -> None:
        with needs_extra("train", f"Reading the tool calls of {family}"):
            import renderers  # type: ignore[import-untyped]

        self._renderer = renderers.create_renderer(tokenizer, renderers.config_from_name(family))
        self.opener = next((opener for name, opener in _OPENERS.items() if family.startswith(name)), None)
        self.stop_ids = set(self._renderer.get_stop_token_ids())

    def parse(self, text: str, ids: Sequence[int], prompt_ids: Sequence[int], tools: list[Json]) -> Parsed:
        specs: Any = tools or None
        try:
            reply = self._renderer.parse_response(list(ids), tools=specs, prompt_ids=list(map(int, prompt_ids)))
        except Exception:
            log.exception("a reply could not be parsed, and is passed on as text")
            return Parsed(text)
        calls, broken = [], []
        for written in reply.tool_calls:
            arguments = {} if written.arguments is None else written.arguments
            if tools and written.status == "ok" and (call := written_call(written.name, arguments, written.id)):
                calls.append(call)
            else:
                broken.append(written.raw)
        if self.opener is None:
            return Parsed("\n".join(filter(None, [reply.content, *broken])), calls, reply.reasoning_content or "")
        return Parsed("".join(f"\n{raw}" for raw in broken), calls) if calls else Parsed(text)


def find_syntax(model: ModelConfig, template: ChatTemplate, tokenizer: Tokenizer) -> Syntax | None:
    """None if the model has no syntax that can be read, or if the config asks for the fallback."""
    if model.tool_parser == "fallback":
        return None
    if model.tool_parser != "auto":
        try:
            return _syntax(model.tool_parser, tokenizer)
        except Exception as error:
            raise UsageError(f"model.tool_parser: cannot use {model.tool_parser!r}: {describe(error)}") from error
    if not template.takes_tools:
        return None
    marked = next((family for family, marks in _MARKS if all(mark in template.source for mark in marks)), None)
    family = marked if marked in _BUILT_IN or model.chat_template else _listed_family(model.name) or marked
    try:
        if family:
            return _syntax(family, tokenizer)
        log.warning("the syntax of this model's tool calls is not known: set model.tool_parser if it is a listed one")
    except Exception as error:
        log.warning("this model's tool calls look like %s's, but cannot be read so: %s", family, describe(error))
    return None


def _listed_family(name: str) -> str | None:
    with needs_extra("train", "Reading this model's tool calls"):
        from renderers.base import MODEL_RENDERER_MAP  # type: ignore[import-untyped]

    family: str | None = MODEL_RENDERER_MAP.get(name)
    return family


def _syntax(family: str, tokenizer: Tokenizer) -> Syntax:
    if family in _BUILT_IN:
        return _BUILT_IN[family]
    if (original := getattr(tokenizer, "original", None)) is None:
        raise ValueError(f"the dummy engine reads only {', '.join(_BUILT_IN)}")
    return RendererSyntax(family, original)
