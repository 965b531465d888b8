"""Responses' `item_reference`, by which some SDKs send back an earlier reply's items."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from rollmesh import limits
from rollmesh.json_types import Json
from rollmesh.v1.gateway_pb2 import CALL_STATUS_FINISHED, Call
from rollmesh_gateway.http.errors import ApiError

REFERENCE = "item_reference"
_ITEM_ID = re.compile(r"(msg|rs|fc)_([0-9a-f]{16})([0-9]{1,6})")


def with_items(raw: Json, records: Sequence[Call]) -> Json:
    """The request, with each reference replaced by the item of the attempt's records that it names."""
    if not isinstance(raw.get("input"), list):
        return raw
    replies = {record.span_id: record.reply_json for record in records if record.status == CALL_STATUS_FINISHED}
    items, size = [], 0
    for given in raw["input"]:
        if isinstance(given, dict) and given.get("type") == REFERENCE:
            given = _item(given.get("id"), replies)
            # A short list of references could otherwise stand for a request of any size.
            if (size := size + len(orjson.dumps(given))) > limits.REQUEST_BYTES:
                raise ApiError("input: The items that it refers to are too large.", status=413, param="input")
        items.append(given)
    return raw | {"input": items}


def _item(name: Any, replies: Mapping[str, str]) -> Json:
    found = _ITEM_ID.fullmatch(name) if isinstance(name, str) else None
    if found and found[2] in replies:
        reply = orjson.loads(replies[found[2]] or "{}")
        text, reasoning = reply.get("content") or "", reply.get("reasoning_content") or ""
        if found[1] == "msg":
            return {"role": "assistant", "content": text}
        if found[1] == "rs":
            return {"type": "reasoning", "content": reasoning}
        # A reply's calls come after its items of text.
        calls = dict(enumerate(reply.get("tool_calls") or [], bool(text) + bool(reasoning)))
        if call := calls.get(int(found[3])):
            return {"type": "function_call", "call_id": call["id"], **call["function"]}
    raise ApiError(f"input: An `{REFERENCE}` must name an item of a reply in the same attempt.", param="input")
