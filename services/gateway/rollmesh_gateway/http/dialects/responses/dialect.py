"""OpenAI's Responses."""

import time
from collections.abc import Sequence
from typing import Any

from rollmesh.json_types import Json
from rollmesh.records.delta import whole_conversations
from rollmesh.v1.gateway_pb2 import CALL_STATUS_FINISHED, Call
from rollmesh_gateway.calls.types import Delta, Reply, ToolCall
from rollmesh_gateway.http.dialects.base import event
from rollmesh_gateway.http.dialects.conversation import canonical, system_message
from rollmesh_gateway.http.dialects.openai import error_body
from rollmesh_gateway.http.dialects.responses.request import read_request
from rollmesh_gateway.http.dialects.responses.toolbox import Toolbox
from rollmesh_gateway.http.errors import ApiError

_TEXT, _REASONING = "output_text", "reasoning_text"
# Instructions do not carry over to the next response, so an ID tells whether its record begins with them.
_INSTRUCTED, _PLAIN = "resp_i", "resp_p"
_STREAMED_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class Responses:
    def __init__(self, raw: Json) -> None:
        self._toolbox = Toolbox()
        body, self.request = read_request(raw, self._toolbox)
        self.previous_id = body.previous_response_id
        self._instructions, self._items = system_message(body.instructions, "instructions"), self.request.messages
        if not self.previous_id:
            self.request.messages = canonical([self._instructions, *self._items], "input")
        self._echo = {
            "object": "response",
            "created_at": int(time.time()),
            "model": self.request.model,
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "max_output_tokens": body.max_output_tokens,
            "parallel_tool_calls": self.request.parallel_tool_calls,
            "tool_choice": body.tool_choice or "auto",
            "tools": raw.get("tools") or [],
            "text": raw.get("text") or {"format": {"type": "text"}},
            "error": None,
        }
        self._sequence = 0
        self._done: list[Json] = []
        self._open: str | None = None
        self._text = ""

    def follow(self, records: Sequence[Call]) -> None:
        """Put the conversation of `previous_response_id`, which must be among these records, before the input."""
        for record in records:
            names = (_INSTRUCTED + record.span_id, _PLAIN + record.span_id)
            if self.previous_id in names and record.status == CALL_STATUS_FINISHED:
                earlier = whole_conversations(records[: record.call_index + 1])[-1]
                history = earlier.messages[self.previous_id == names[0] :]
                reply = earlier.reply | {"content": earlier.reply["content"] or ""}
                self.request.messages = canonical([self._instructions, *history, reply, *self._items], "input")
                self.request.size += sum(record.ByteSize() for record in records)
                return
        message = "The previous response was not found. Only those of the same attempt can be continued."
        raise ApiError(message, code="previous_response_not_found", param="previous_response_id")

    def whole(self, reply: Reply) -> Json:
        choice = reply.choices[0]
        texts = [(_REASONING, choice.reasoning)] if choice.reasoning else []
        texts += [(_TEXT, choice.content)] if choice.content or not choice.tool_calls else []
        output = [_text_item(reply, index, kind, text) for index, (kind, text) in enumerate(texts)]
        output += [self._call_item(reply, index, call) for index, call in enumerate(choice.tool_calls, len(output))]
        return self._finished(reply, output)

    def begin(self, reply: Reply) -> bytes:
        response = self._response(reply, "in_progress", [])
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def delta(self, reply: Reply, delta: Delta) -> bytes:
        events = b""
        for kind, text in ((_REASONING, delta.reasoning), (_TEXT, delta.content)):
            if text:
                events += self._continue(reply, kind)
                events += self._event(f"{kind}.delta", **self._place(reply, kind), delta=text, logprobs=[])
                self._text += text
        return events

    def end(self, reply: Reply) -> bytes:
        choice = reply.choices[0]
        events = b"" if choice.content or choice.tool_calls else self._continue(reply, _TEXT)
        events += self._close(reply)
        for call in choice.tool_calls:
            events += self._call_events(self._call_item(reply, len(self._done), call))
        response = self._finished(reply, self._done)
        return events + self._event(response["status"], response=response)

    def fail(self, error: ApiError) -> bytes:
        # The API's error event is flat, but the SDKs raise only for a nested one.
        body = error_body(error)
        return event(body["error"] | body | {"type": "error", "sequence_number": self._sequence}, "error")

    def _response(self, reply: Reply, status: str, output: list[Json]) -> Json:
        name = (_INSTRUCTED if self._instructions["content"] else _PLAIN) + reply.id
        return {"id": name, "status": status, "output": output, "incomplete_details": None, "usage": None} | self._echo

    def _finished(self, reply: Reply, output: list[Json]) -> Json:
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }
        if reason := _INCOMPLETE.get(reply.choices[0].finish_reason):
            return self._response(reply, "incomplete", output) | {
                "usage": usage,
                "incomplete_details": {"reason": reason},
            }
        return self._response(reply, "completed", output) | {"usage": usage}

    def _event(self, kind: str, **fields: Any) -> bytes:
        self._sequence += 1
        return event({"type": f"response.{kind}", "sequence_number": self._sequence - 1} | fields, f"response.{kind}")

    def _place(self, reply: Reply, kind: str) -> Json:
        index = len(self._done)
        return {"item_id": _item_id(reply, index, kind), "output_index": index, "content_index": 0}

    def _continue(self, reply: Reply, kind: str) -> bytes:
        """Open an item of text, unless one of its kind is open."""
        if self._open == kind:
            return b""
        events = self._close(reply)
        self._open, self._text = kind, ""
        item = _text_item(reply, len(self._done), kind, "")
        empty = item | {"status": "in_progress", "content": []}
        events += self._event("output_item.added", output_index=len(self._done), item=empty)
        return events + self._event("content_part.added", **self._place(reply, kind), part=item["content"][0])

    def _close(self, reply: Reply) -> bytes:
        if (kind := self._open) is None:
            return b""
        self._open = None
        item, place = _text_item(reply, len(self._done), kind, self._text), self._place(reply, kind)
        events = self._event(f"{kind}.done", **place, text=self._text, logprobs=[])
        return events + self._event("content_part.done", **place, part=item["content"][0]) + self._item_done(item)

    def _call_item(self, reply: Reply, index: int, call: ToolCall) -> Json:
        return {"id": f"fc_{reply.id}{index}", "status": "completed", "call_id": call.id} | self._toolbox.item(call)

    def _call_events(self, item: Json) -> bytes:
        place = {"item_id": item["id"], "output_index": len(self._done)}
        field = _STREAMED_FIELDS.get(item["type"])
        begun = item | {"status": "in_progress"} | ({field: ""} if field else {})
        events = self._event("output_item.added", output_index=len(self._done), item=begun)
        if field:
            events += self._event(f"{item['type']}_{field}.delta", **place, delta=item[field])
            events += self._event(f"{item['type']}_{field}.done", **place, name=item["name"], **{field: item[field]})
        return events + self._item_done(item)

    def _item_done(self, item: Json) -> bytes:
        self._done.append(item)
        return self._event("output_item.done", output_index=len(self._done) - 1, item=item)


def _item_id(reply: Reply, index: int, kind: str) -> str:
    return f"{'msg' if kind == _TEXT else 'rs'}_{reply.id}{index}"


def _text_item(reply: Reply, index: int, kind: str, text: str) -> Json:
    item = {"id": _item_id(reply, index, kind), "status": "completed"}
    if kind == _REASONING:
        return item | {"type": "reasoning", "summary": [], "content": [{"type": kind, "text": text}]}
    part = {"type": kind, "text": text, "annotations": [], "logprobs": []}
    return item | {"type": "message", "role": "assistant", "content": [part]}
