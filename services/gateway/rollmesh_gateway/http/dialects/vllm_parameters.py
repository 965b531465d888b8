"""The parameters that vLLM adds to the providers' APIs. Agents that were written against it send them."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

from rollmesh.json_types import Json
from rollmesh_gateway.calls.types import Request
from rollmesh_gateway.http.dialects.base import given, refuse_given, refuse_present, validated
from rollmesh_gateway.http.errors import ApiError, unsupported
from rollmesh_gateway.text.tool_syntax import parse_object

# A call trains on the logprobs that it was sampled with, and the learner knows only the temperature.
_OTHER_DISTRIBUTIONS = (
    *("ignore_eos", "min_tokens", "use_beam_search", "allowed_token_ids", "bad_words", "logits_processors"),
    *("guided_regex", "guided_choice", "guided_grammar", "watermarking", "vllm_xargs"),
)
_OTHER_PROMPTS = ("chat_template", "documents", "prompt_embeds", "previous_input_messages")
_OTHER_REPLIES = (
    *("echo", "logprob_token_ids", "return_prompt_text", "enable_response_messages", "repetition_detection"),
    *("kv_transfer_params", "ec_transfer_params"),
)
_OTHER_GRAMMARS = ("regex", "choice", "grammar", "structural_tag")


class _Parameters(BaseModel):
    include_stop_str_in_output: bool | None = None
    stop_token_ids: list[Annotated[int, Field(ge=0)]] | None = Field(default=None, max_length=64)
    return_tokens_as_token_ids: bool | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, bool | int | float | str | None] | None = None
    structured_outputs: Json | None = None
    guided_json: Any = None


def read_vllm_parameters(raw: Json, request: Request) -> None:
    """Add them to a request that has its own API's parameters already."""
    refuse_given(raw, *_OTHER_DISTRIBUTIONS, *_OTHER_PROMPTS, *_OTHER_REPLIES)
    refuse_present(raw, "prompt_logprobs", "truncate_prompt_tokens")
    body = validated(_Parameters, raw)
    if body.add_special_tokens and request.prompt is None:
        raise unsupported("`add_special_tokens` with a chat template", "add_special_tokens")
    if body.add_generation_prompt is False and not request.continues:
        raise unsupported("`add_generation_prompt: false` without a reply to continue", "add_generation_prompt")
    request.keeps_stop = bool(body.include_stop_str_in_output)
    request.stop_ids = frozenset(body.stop_token_ids or ())
    request.tokens_as_ids = bool(body.return_tokens_as_token_ids)
    request.adds_special_tokens = request.prompt is None or body.add_special_tokens is not False
    if request.prompt is None:
        request.template_kwargs |= body.chat_template_kwargs or {}
        request.hosted_options |= given(raw, "chat_template_kwargs")
    _add_schema(request, body.guided_json, "guided_json")
    _add_schema(request, _structured_schema(body.structured_outputs or {}), "structured_outputs")


def _structured_schema(outputs: Json) -> Any:
    if other := next(iter(given(outputs, *_OTHER_GRAMMARS)), None):
        raise unsupported(f"`structured_outputs.{other}`", "structured_outputs")
    return {} if outputs.get("json_object") else outputs.get("json")


def _add_schema(request: Request, written: Any, param: str) -> None:
    if written is None:
        return
    schema = parse_object(written) if isinstance(written, str) else written
    if not isinstance(schema, dict):
        raise ApiError(f"{param}: Input should be a JSON schema.", code="invalid_value", param=param)
    schema = schema or {"type": "object"}
    if request.json_schema not in (None, schema):
        raise unsupported(f"`{param}` beside another format for the reply", param)
    request.json_schema = schema
    request.hosted_options.pop("response_format", None)
