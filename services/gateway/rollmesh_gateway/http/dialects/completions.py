"""OpenAI's legacy completions, with a prompt of text or of token ids."""

from collections import Counter
from typing import Any

from rollmesh.json_types import Json
from rollmesh_gateway.calls.types import Choice, Delta, Reply
from rollmesh_gateway.http.dialects.base import TopLogprobs, given, refuse_given, validated
from rollmesh_gateway.http.dialects.openai import SAMPLING_OPTIONS, ChoicesBody, ChoicesDialect
from rollmesh_gateway.http.dialects.vllm_parameters import read_vllm_parameters
from rollmesh_gateway.http.errors import ApiError, unsupported


class _Body(ChoicesBody):
    prompt: Any
    logprobs: TopLogprobs | None = None
    best_of: int | None = None


class Completions(ChoicesDialect):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, raw: Json) -> None:
        refuse_given(raw, "suffix")
        body = validated(_Body, raw)
        super().__init__(body)
        if (body.best_of or 1) > self.request.n:
            raise unsupported("`best_of`", "best_of")
        self.request.prompt = _prompt(body.prompt)
        self.request.top_logprobs = body.logprobs
        self.request.hosted_options = given(raw, *SAMPLING_OPTIONS, "response_format")
        read_vllm_parameters(raw, self.request)
        self._offsets: Counter[int] = Counter()

    def whole(self, reply: Reply) -> Json:
        # vLLM puts the prompt's ids on each choice of this API, and clients written for it look there.
        body = super().whole(reply)
        return body | {"choices": [choice | self._prompt_ids(reply) for choice in body["choices"]]}

    def _whole_choice(self, choice: Choice) -> Json:
        return {"text": choice.content} | self._logprobs(choice.index, choice.shown_logprobs)

    def _first_part(self) -> Json:
        return {"text": ""}

    def _next_part(self, delta: Delta) -> Json:
        return {"text": delta.content} | self._logprobs(delta.index, delta.shown_logprobs)

    def _last_parts(self, choice: Choice) -> list[Json]:
        return [{"text": ""}]

    def _logprobs(self, index: int, shown: list[Json]) -> Json:
        if self.request.top_logprobs is None:
            return {}
        offsets = []
        for entry in shown:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(entry["token"])
        logprobs = {
            "tokens": [entry["token"] for entry in shown],
            "token_logprobs": [entry["logprob"] for entry in shown],
            "top_logprobs": [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in shown],
            "text_offset": offsets,
        }
        return {"logprobs": logprobs}


def _prompt(prompt: Any) -> str | list[int]:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise unsupported("More than one `prompt` in a request", "prompt")
        prompt = prompt[0]
    if isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
        return prompt
    raise ApiError("prompt: Input should be a string or a list of token ids.", param="prompt")
