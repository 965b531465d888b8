"""Choosing the syntax of a model's tool calls. Families with no parser here are read by `renderers`."""

import logging
from typing import Any

from rollmesh.config.model import ModelConfig
from rollmesh.errors import UsageError, describe, needs_extra
from rollmesh_gateway.text import tagged_calls
from rollmesh_gateway.text.gemma_calls import GemmaCalls
from rollmesh_gateway.text.harmony import Harmony
from rollmesh_gateway.text.template import ToolSupport
from rollmesh_gateway.text.tokenizer import Tokenizer
from rollmesh_gateway.text.tool_syntax import BareJson, Hermes, Parsed, ReplyContext, Syntax, written_call

log = logging.getLogger(__name__)

_BUILT_IN: dict[str, Syntax] = {
    **dict.fromkeys(["hermes", "qwen3"], Hermes()),
    "llama-3": BareJson(),
    "gemma4": GemmaCalls(),
    "gpt-oss": Harmony(),
}
_TAGGED = {
    **dict.fromkeys(["qwen3.5", "qwen3.6", "qwen3.8", "prime-qwen3"], tagged_calls.QWEN),
    **dict.fromkeys(["nemotron-3", "nemotron-3-ultra", "nemotron-3.5"], tagged_calls.QWEN),
    **dict.fromkeys(["glm-4.5", "glm-5", "glm-5.1", "glm-5.3"], tagged_calls.GLM),
    **dict.fromkeys(["laguna-xs.2", "laguna-m.1", "laguna-xs-2.1", "laguna-s-2.1"], tagged_calls.LAGUNA),
    "minimax-m2": tagged_calls.MINIMAX,
    "hy3": tagged_calls.HY3,
}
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
    "kimi": "<|tool_calls_section_begin|>",
    "deepseek-v3": "<｜tool▁calls▁begin｜>",  # noqa: RUF001
}


class RendererSyntax:
    reasoning_tags = None

    def __init__(self, family: str, tokenizer: Any) -> None:
        with needs_extra("train", f"Reading the tool calls of {family}"):
            import renderers  # type: ignore[import-untyped]

        self._renderer = renderers.create_renderer(tokenizer, renderers.config_from_name(family))
        self.opener = next((opener for name, opener in _OPENERS.items() if family.startswith(name)), None)
        self.stop_tokens: list[str] = tokenizer.convert_ids_to_tokens(self._renderer.get_stop_token_ids())

    def parse(self, text: str, context: ReplyContext) -> Parsed:
        tools: Any = context.tools or None
        prompt_ids = list(map(int, context.prompt_end))
        try:
            reply = self._renderer.parse_response(list(context.ids), tools=tools, prompt_ids=prompt_ids)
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


def find_syntax(model: ModelConfig, support: ToolSupport, tokenizer: Tokenizer) -> Syntax | None:
    """None if the model has no syntax that can be read, or if the config asks for the fallback."""
    if model.tool_parser == "fallback":
        return None
    if model.tool_parser != "auto":
        try:
            return _syntax(model.tool_parser, support, tokenizer)
        except Exception as error:
            raise UsageError(f"model.tool_parser: cannot use {model.tool_parser!r}: {describe(error)}") from error
    if not support.takes_tools:
        return None
    source = support.template.source
    marked = next((family for family, marks in _MARKS if all(mark in source for mark in marks)), None)
    known = marked in _BUILT_IN or marked in _TAGGED
    family = marked if known or model.chat_template else _listed_family(model.name) or marked
    try:
        if family:
            return _syntax(family, support, tokenizer)
        log.warning("the syntax of this model's tool calls is not known: set model.tool_parser if it is a listed one")
    except Exception as error:
        log.warning("this model's tool calls look like %s's, but cannot be read so: %s", family, describe(error))
    return None


def _listed_family(name: str) -> str | None:
    with needs_extra("train", "Reading this model's tool calls"):
        from renderers.base import MODEL_RENDERER_MAP  # type: ignore[import-untyped]

    family: str | None = MODEL_RENDERER_MAP.get(name)
    return family


def _syntax(family: str, support: ToolSupport, tokenizer: Tokenizer) -> Syntax:
    if family in _BUILT_IN:
        return _BUILT_IN[family]
    if family in _TAGGED:
        return tagged_calls.TaggedCalls(_TAGGED[family], support.writes_as)
    if (original := getattr(tokenizer, "original", None)) is None:
        raise ValueError(f"the dummy engine reads only {', '.join([*_BUILT_IN, *_TAGGED])}")
    return RendererSyntax(family, original)
