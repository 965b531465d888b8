"""The calls of one conversation as one sequence, as trainers that never render a history again would hold it."""

from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np
import orjson

from rollmesh.records.delta import chained_tokens
from rollmesh.tokens import Tokens, shared_length
from rollmesh.v1.gateway_pb2 import Call, DecodeCompletionResponse
from rollmesh_gateway.text.tokenizer import Tokenizer


def decode_completion(
    tokenizer: Tokenizer, stop_ids: Collection[int], calls: Sequence[Call], chain: Sequence[int]
) -> DecodeCompletionResponse:
    """`calls` are all of an attempt's records, and `chain` the indexes of those that continue one another."""
    tokens = chained_tokens(calls)
    ids: list[int] = []
    for index, following in pairwise(chain):
        prompt, next_prompt = np.asarray(tokens[index][0]), np.asarray(tokens[following][0])
        ids += _up_to_next_reply(prompt, list(calls[index].completion_ids), next_prompt, stop_ids)
    reply = list(calls[chain[-1]].completion_ids)
    parsed = tokenizer.parse_reply(reply, np.asarray(tokens[chain[-1]][0]).tolist())
    return DecodeCompletionResponse(
        ids=ids + reply,
        text=tokenizer.plain_text(ids + reply),
        reply_text=tokenizer.plain_text(reply),
        parsed_reply_json=orjson.dumps(parsed).decode() if parsed else "",
    )


def _up_to_next_reply(prompt: Tokens, reply: list[int], next_prompt: Tokens, stop_ids: Collection[int]) -> list[int]:
    """A reply as it was sampled, and then what the next prompt has after it."""
    shared = shared_length(np.concatenate([prompt, np.array(reply, np.int32)]), next_prompt)
    if shared < len(prompt) + len(reply) and reply and reply[-1] in stop_ids:
        # The template wrote the reply anew, perhaps without its reasoning, but the turn still ends in the same token.
        ends = np.flatnonzero(next_prompt == reply[-1])[np.count_nonzero(prompt == reply[-1]) :]
        if len(ends):
            return [*reply, *next_prompt[ends[0] + 1 :].tolist()]
    return [*reply[: max(0, shared - len(prompt))], *next_prompt[shared:].tolist()]
