"""The runner's end of a sandbox's executor."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from typing import Any

from rollmesh.errors import RollmeshError
from rollmesh.executor import wire
from rollmesh.runtime.waiting import first_of
from rollmesh.v1 import scheduler_pb2 as pb

_FILE_WORK_SECONDS = 600


class WorkspaceError(RollmeshError):
    """A sandbox could not do what it was asked. Once the agent has run in it, that is the agent's doing."""

    def __init__(self, message: str, mesh_fault: pb.Result | None = None) -> None:
        """`mesh_fault` is for what the launcher knows to be no agent's doing, such as an eviction."""
        super().__init__(message)
        self.mesh_fault = mesh_fault


class ExecutorClient:
    def __init__(
        self,
        replies: asyncio.StreamReader,
        send: Callable[[bytes], Awaitable[None]],
        why_lost: Callable[[], Awaitable[WorkspaceError]],
    ) -> None:
        self._replies = replies
        self._write = send
        self._why_lost = why_lost

    async def greeting(self) -> dict[str, Any]:
        """The variables and the working folder that the executor was started with."""
        return (await self._receive())[0]

    async def ask(self, do: str, payload: bytes = b"", **request: Any) -> Any:
        try:
            async with asyncio.timeout(_FILE_WORK_SECONDS):
                await self._send({"do": do, **request}, payload)
                return await self._reply()
        except TimeoutError:
            raise WorkspaceError(f"the sandbox did not answer in {_FILE_WORK_SECONDS} s") from None

    async def run(self, order: dict[str, Any], stdin: bytes, limit: Callable[[], Awaitable[None]] | None) -> Any:
        await self._send({"do": "run", **order}, stdin)
        reply = asyncio.ensure_future(self._reply())
        try:
            if limit:
                await first_of(asyncio.wait([reply]), limit())
                if not reply.done():
                    await self._send({"do": wire.INTERRUPT})
            return await asyncio.wait_for(reply, (order["seconds"] or 0) + _FILE_WORK_SECONDS)
        except TimeoutError:
            raise WorkspaceError("the sandbox did not end a command whose time was up") from None
        finally:
            reply.cancel()

    async def _send(self, fields: dict[str, Any], payload: bytes = b"") -> None:
        with contextlib.suppress(ConnectionError):  # the reply's absence tells more
            for part in filter(None, wire.encode(fields, payload)):
                await self._write(part)

    async def _reply(self) -> Any:
        fields, payload = await self._receive()
        if "error" in fields:
            raise WorkspaceError(fields["error"])
        return payload if "bytes" in fields else fields["value"]

    async def _receive(self) -> tuple[dict[str, Any], bytes]:
        try:
            text, payload = wire.LENGTHS.unpack(await self._replies.readexactly(wire.LENGTHS.size))
            return json.loads(await self._replies.readexactly(text)), await self._replies.readexactly(payload)
        except (asyncio.IncompleteReadError, ConnectionError):
            raise await self._why_lost() from None
