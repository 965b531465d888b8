"""One model's way of writing conversations: the prompt for a request, and a reader for its reply."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollmesh.config.model import ModelConfig
from rollmesh.errors import UsageError, describe
from rollmesh.json_types import Json
from rollmesh.tokens import Tokens
from rollmesh_gateway.calls.types import Request
from rollmesh_gateway.http.errors import ApiError, ContextLengthError
from rollmesh_gateway.text.messages import for_template, with_system_as_user, with_tools_as_text
from rollmesh_gateway.text.prompt_encoder import PieceCache, PromptEncoder
from rollmesh_gateway.text.reply_parser import END_THINK, THINK, ReplyParser, State
from rollmesh_gateway.text.template import ChatTemplate
from rollmesh_gateway.text.tokenizer import BREAK, Tokenizer
from rollmesh_gateway.text.tool_families import RendererSyntax, find_syntax
from rollmesh_gateway.text.tool_syntax import BareJson, Hermes, Parsed

log = logging.getLogger(__name__)

_PLAIN_TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
{{ message.role | capitalize }}: {{ message.content }}{{ eos_token if message.role == "assistant" }}

{% endfor %}
{% if add_generation_prompt %}Assistant:{% endif %}"""
# Enough for a parser to see whether the prompt opened the reasoning.
_PROMPT_END = 64


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: Tokens
    opens_reasoning: bool = False


class ChatFormat:
    def __init__(self, model: ModelConfig, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        source = _template_source(model, tokenizer)
        try:
            self._template = ChatTemplate(source, tokenizer.named_tokens | model.chat_template_kwargs)
            sample = self._template.plain_conversation()
        except Exception as error:
            raise UsageError(f"model.chat_template: the chat template does not work: {describe(error)}") from error

        # Some tokenizers do not mark the tokens that start and end a turn as special.
        turn_tokens = {token for token in tokenizer.added_tokens if token.strip() and token in sample}
        turn_tokens -= {THINK, END_THINK}
        self._encoder = PromptEncoder(
            tokenizer, (tokenizer.special_tokens - {THINK, END_THINK}) | turn_tokens, turn_tokens
        )

        syntax = find_syntax(model, self._template, tokenizer)
        self.tools_as_text = syntax is None or not self._template.takes_tools
        self._syntax = syntax or Hermes()
        self._thinks = END_THINK in source or THINK in source
        if model.reasoning_parser != "auto":
            self._thinks = model.reasoning_parser == "think"

        ending = self._template.after_reply().lstrip()
        self.stop_ids = frozenset(
            tokenizer.stop_ids
            | {tokenizer.added_tokens[token] for token in turn_tokens if ending.startswith(token)}
            | (syntax.stop_ids if isinstance(syntax, RendererSyntax) else set())
        )

    def prompt(self, request: Request, pieces: PieceCache, limit: int) -> Prompt:
        """What is sure to have more than `limit` tokens is refused before it is tokenised."""
        if len(request.messages) > limit:
            raise ContextLengthError(limit)
        text = request.prompt if isinstance(request.prompt, str) else self.render(request)
        most = limit * self.tokenizer.longest_token
        if len(text) > most and len(text.replace(BREAK, "")) > most:
            raise ContextLengthError(limit)
        if request.prompt is not None:
            return Prompt(np.array(self.tokenizer.encode(text, document=True), np.int32))
        return Prompt(self._encoder.encode(text, pieces), text[-_PROMPT_END:].rstrip().endswith(THINK))

    def render(self, request: Request) -> str:
        messages, tools = self._fit(request.messages, request.tools)
        messages, tools, variables = self._encoder.as_text([messages, tools, request.template_kwargs])
        begun: str = messages.pop()["content"] if request.continues else ""
        try:
            return self._template.render(messages, tools, variables) + begun
        except Exception as error:  # a template refuses by raising anything at all
            message = f"The model's chat template cannot render these messages: {describe(error)[:500]}"
            raise ApiError(message.replace(BREAK, ""), param="messages") from error

    def _fit(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        template = self._template
        messages = for_template(messages, parse_arguments=self.tools_as_text or not template.wants_arguments_as_text)
        if self.tools_as_text:
            messages, tools = with_tools_as_text(messages, tools), []
        if not (template.takes_system and template.takes_late_system):
            messages = with_system_as_user(messages, keep_first=template.takes_system)
        return messages, tools

    def reader(self, request: Request, prompt: Prompt) -> ReplyParser:
        tools = [] if request.tool_choice == "none" else request.tools
        constrained = request.json_schema is not None or request.tool_choice == "required"
        prompt_end: Any = prompt.ids[-_PROMPT_END:]

        def parse(text: str, ids: Sequence[int]) -> Parsed:
            if constrained and (parsed := BareJson().parse(text, ids, prompt_end, tools)).calls:
                return parsed
            # The dummy engine's scripts follow no grammar.
            if constrained and text.lstrip().startswith("{"):
                return Parsed(text)
            return self._syntax.parse(text, ids, prompt_end, tools)

        if request.prompt is not None or (constrained and not tools):
            return ReplyParser("content", None, parse)
        if constrained or self._syntax.opener is None:
            return ReplyParser("calls", None, parse)
        state: State = "content" if not self._thinks else "reasoning" if prompt.opens_reasoning else "start"
        return ReplyParser(state, self._syntax.opener if tools else None, parse)


def _template_source(model: ModelConfig, tokenizer: Tokenizer) -> str:
    if model.chat_template:
        try:
            return model.chat_template.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UsageError(f"model.chat_template: cannot read {model.chat_template}: {describe(error)}") from error
    if not tokenizer.chat_template:
        log.warning("%s has no chat template, so turns are written as `User: ...`; set model.chat_template", model.name)
    return tokenizer.chat_template or _PLAIN_TEMPLATE
