"""What OpenAI's dialects share: errors, usage, the model list, and the envelope of choices."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, Field

from rollmesh.json_types import Json
from rollmesh_gateway.calls.types import Choice, Delta, Reply, Request
from rollmesh_gateway.http.dialects.base import ChoiceCount, ModelName, Stops, TokenLimit, event
from rollmesh_gateway.http.errors import ApiError

SAMPLING_OPTIONS = ("temperature", "top_p", "frequency_penalty", "presence_penalty", "logit_bias", "seed")
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def model_entry(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "rollmesh"}


def model_list(names: Iterable[str]) -> Json:
    return {"object": "list", "data": [model_entry(name) for name in names]}


def effort_variables(effort: Any) -> Json:
    """Templates agree on how reasoning is turned off. Each has levels of its own, and many refuse any other."""
    return {"enable_thinking": False} if effort == "none" else {}


class _Schema(BaseModel):
    definition: Json = Field(default={}, alias="schema")


class _ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChoicesBody(BaseModel):
    model: ModelName | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: ChoiceCount | None = None
    max_tokens: TokenLimit | None = None
    stop: Stops = []
    response_format: _ResponseFormat | None = None
    return_token_ids: bool | None = None


class ChoicesDialect(ABC):
    """Chat completions and legacy completions differ only in what a choice looks like."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: ChoicesBody) -> None:
        self.request = Request(
            model=body.model or "",
            stream=bool(body.stream),
            n=body.n or 1,
            max_tokens=body.max_tokens,
            stop=[stop for stop in body.stop if stop],
            json_schema=_schema(body.response_format),
        )
        self._usage_chunk = bool(body.stream_options and body.stream_options.include_usage)
        self._token_ids = body.return_token_ids is not False
        self._created = int(time.time())

    @abstractmethod
    def _whole_choice(self, choice: Choice) -> Json: ...

    @abstractmethod
    def _first_part(self) -> Json: ...

    @abstractmethod
    def _next_part(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _last_parts(self, choice: Choice) -> list[Json]:
        """The last of them is given the finish reason."""

    def whole(self, reply: Reply) -> Json:
        choices = [
            self._choice(choice.index, self._whole_choice(choice), choice.finish_reason) | self._ids(reply, choice.ids)
            for choice in reply.choices
        ]
        return self._envelope(reply, self.whole_object, choices) | {"usage": _usage(reply)} | self._prompt_ids(reply)

    def begin(self, reply: Reply) -> bytes:
        first, *others = (self._chunk(reply, self._choice(c.index, self._first_part())) for c in reply.choices)
        return b"".join(map(event, [first | self._prompt_ids(reply), *others]))

    def delta(self, reply: Reply, delta: Delta) -> bytes:
        return event(
            self._chunk(reply, self._choice(delta.index, self._next_part(delta)) | self._ids(reply, delta.ids))
        )

    def end(self, reply: Reply) -> bytes:
        chunks = []
        for choice in reply.choices:
            *parts, last = self._last_parts(choice)
            chunks += [self._chunk(reply, self._choice(choice.index, part)) for part in parts]
            chunks.append(self._chunk(reply, self._choice(choice.index, last, choice.finish_reason)))
        if self._usage_chunk:
            chunks.append(self._chunk(reply) | {"usage": _usage(reply)})
        return b"".join(map(event, chunks)) + b"data: [DONE]\n\n"

    def fail(self, error: ApiError) -> bytes:
        return event(error_body(error))

    def _choice(self, index: int, part: Json, finish_reason: str | None = None) -> Json:
        return {"index": index, "logprobs": None, "finish_reason": finish_reason} | part

    def _chunk(self, reply: Reply, *choices: Json) -> Json:
        return self._envelope(reply, self.chunk_object, list(choices))

    def _envelope(self, reply: Reply, kind: str, choices: list[Json]) -> Json:
        name, model = f"{self.id_prefix}-{reply.id}", self.request.model
        return {"id": name, "object": kind, "created": self._created, "model": model, "choices": choices}

    def _ids(self, reply: Reply, ids: list[int]) -> Json:
        return {"token_ids": ids} if self._token_ids and reply.prompt_ids is not None else {}

    def _prompt_ids(self, reply: Reply) -> Json:
        return {"prompt_token_ids": reply.prompt_ids} if self._token_ids and reply.prompt_ids is not None else {}


def _schema(response_format: _ResponseFormat | None) -> Json | None:
    if not response_format or response_format.type == "text":
        return None
    if response_format.type == "json_object":
        return {"type": "object"}
    if not response_format.json_schema:
        raise ApiError("response_format.json_schema: Field required.", param="response_format.json_schema")
    return response_format.json_schema.definition or {"type": "object"}


def _usage(reply: Reply) -> Json:
    prompt, completion = reply.prompt_tokens, reply.completion_tokens
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
