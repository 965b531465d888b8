"""When, and over which connections, each runner with an issued token has shown its session."""

import asyncio
import time
from collections import defaultdict, deque

_CONNECTIONS_KEPT = 16


class Presence:
    """A runner with no key proves nothing when it seals, finishes or restarts, so this is all there is to go by."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._heard: dict[str, float] = {}
        self._connections: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=_CONNECTIONS_KEPT))

    def note(self, runner: str, connection: str) -> None:
        self._heard[runner] = time.monotonic()
        if connection not in self._connections[runner]:
            self._connections[runner].append(connection)

    def is_anothers(self, connection: str, runner: str) -> bool:
        """A connection that is new may well be the runner's own, or its sidecar's."""
        users = {name for name, known in self._connections.items() if connection in known}
        return bool(users) and runner not in users

    async def stays_silent(self, runner: str, seconds: float) -> bool:
        """Wait until this long after the runner was last heard from, and tell whether it has been heard from since."""
        heard = self._heard.get(runner, self._began)
        await asyncio.sleep(heard + seconds - time.monotonic())
        return self._heard.get(runner, self._began) == heard
