"""An HTTP reply, written as the gRPC messages that Envoy turns back into one."""

import asyncio
from contextlib import suppress

from google.api.httpbody_pb2 import HttpBody

from rollmesh.limits import MIB
from rollmesh.records.refusals import REFUSAL_HEADER, refusal_header
from rollmesh.rpc.server import Context

# Envoy buffers each message whole, and refuses one that is too large.
_MESSAGE_BYTES = 4 * MIB


class ResponseWriter:
    def __init__(self, context: Context) -> None:
        self.size = 0
        """The bytes of the body so far."""
        self.streaming = False
        self.recorded = False
        self.refusal: str | None = None
        """Why a model call is refused, for Envoy's span of it."""
        self.ended = False
        self._context = context
        self._status = 200
        self._headers_sent = False
        self._unsent: list[bytes] = []
        self._writer: asyncio.Task[None] | None = None

    def stream(self, events: bytes) -> None:
        """Never waits, so an agent that stops reading holds up neither the engine nor a weight update."""
        self.streaming = self.recorded = True
        self.size += len(events)
        self._unsent.append(events)
        if events and (not self._writer or self._writer.done()):
            self._writer = asyncio.create_task(self._write_in_background())

    async def finish(self, last: bytes, status: int = 200) -> None:
        """End the reply. A stream that has begun keeps its status."""
        self.ended = True
        if self._writer:
            await self._writer
        self._status = status
        self._unsent.append(last)
        await self._write()

    def abandon(self) -> None:
        if self._writer:
            self._writer.cancel()

    async def _write_in_background(self) -> None:
        # A write fails when the agent has gone, and gRPC then cancels the call's own task.
        with suppress(Exception):
            await self._write()

    async def _write(self) -> None:
        if not self._headers_sent:
            self._headers_sent = True
            headers = [("x-rollmesh-status", str(self._status))]
            if self.recorded:
                headers.append(("x-rollmesh-recorded", "true"))
            elif self.refusal is not None:
                headers.append((REFUSAL_HEADER, refusal_header(self.refusal)))
            await self._context.send_initial_metadata(tuple(headers))
        content_type = "text/event-stream" if self.streaming else "application/json"
        while self._unsent:
            data, self._unsent = b"".join(self._unsent), []
            # Even an empty body needs a message, or Envoy writes an empty JSON list.
            for start in range(0, len(data) if self.streaming else len(data) or 1, _MESSAGE_BYTES):
                await self._context.write(
                    HttpBody(content_type=content_type, data=data[start : start + _MESSAGE_BYTES])
                )
