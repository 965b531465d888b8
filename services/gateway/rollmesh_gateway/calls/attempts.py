"""What the gateway holds in memory for an attempt, from its first call until it is closed."""

import hashlib
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rollmesh.limits import CALLS_PER_ATTEMPT
from rollmesh.records.delta import Differences
from rollmesh.runtime.waiting import Interrupter, Occupancy
from rollmesh.v1.gateway_pb2 import Call
from rollmesh_gateway.http.errors import ApiError
from rollmesh_gateway.store.token_store import TokenStore
from rollmesh_gateway.text.prompt_encoder import PieceCache


class AttemptClosedError(ApiError):
    def __init__(self, attempt_id: str) -> None:
        super().__init__(f"Attempt {attempt_id} has ended, and its key with it.", status=403, code="attempt_closed")


class Stopwatch:
    """Runs while at least one task is inside its `with` block."""

    def __init__(self) -> None:
        self._inside = 0
        self._since = 0.0
        self._total = 0.0

    def __enter__(self) -> None:
        if not self._inside:
            self._since = time.monotonic()
        self._inside += 1

    def __exit__(self, *_error: object) -> None:
        self._inside -= 1
        if not self._inside:
            self._total += time.monotonic() - self._since

    @property
    def seconds(self) -> float:
        return self._total + (time.monotonic() - self._since if self._inside else 0)


def derive_seed(seed: int, number: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed}.{number}".encode(), digest_size=8).digest()) >> 1


class OpenAttempt:
    def __init__(self, attempt_id: str) -> None:
        self.id = attempt_id
        self.closed = False
        self.known = False
        """Whether the store has been asked what happened before this process first saw the attempt."""
        self.calls = 0
        self.open_calls = Occupancy()
        self.closing = Interrupter()
        self.held = Stopwatch()
        self.pieces = PieceCache()
        self.differences = Differences()

    def count_calls(self, count: int) -> range:
        """The numbers of so many new calls."""
        if self.calls + count > CALLS_PER_ATTEMPT:
            raise ApiError(f"An attempt may make at most {CALLS_PER_ATTEMPT} model calls.", code="too_many_calls")
        self.calls += count
        return range(self.calls - count, self.calls)


class OpenAttempts:
    def __init__(self, store: TokenStore) -> None:
        self._store = store
        self._live: dict[str, OpenAttempt] = {}

    def __len__(self) -> int:
        return len(self._live)

    @asynccontextmanager
    async def enter(self, attempt_id: str) -> AsyncIterator[OpenAttempt]:
        """Admit a call. Closing the attempt waits for the block, so the call's record must be queued in it."""
        attempt = self._live.get(attempt_id) or self._live.setdefault(attempt_id, OpenAttempt(attempt_id))
        with attempt.open_calls:
            if not attempt.known:
                closed, calls = await self._store.progress(attempt_id)
                attempt.known, attempt.closed = True, attempt.closed or closed
                attempt.calls = max(attempt.calls, calls)
                if closed:
                    self._live.pop(attempt_id, None)
            if attempt.closed:
                raise AttemptClosedError(attempt_id)
            yield attempt

    async def check(self, attempt_id: str) -> None:
        """Raise if the attempt is closed."""
        async with self.enter(attempt_id):
            return

    async def close(self, attempt_id: str) -> list[Call]:
        if attempt := self._live.get(attempt_id):
            attempt.closed = True
            attempt.closing.interrupt()
            await attempt.open_calls.emptied()
        calls = await self._store.close_attempt(attempt_id)
        self._live.pop(attempt_id, None)
        return calls

    def held_seconds(self, attempt_id: str) -> float:
        return attempt.held.seconds if (attempt := self._live.get(attempt_id)) else 0
