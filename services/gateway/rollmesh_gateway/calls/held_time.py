"""How long the gateway has kept an attempt waiting: with a call open, and no work being done on any of its calls."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# No SDK gives up on a shorter wait.
_LONG_WAIT_SECONDS = 1.0


class HeldTime:
    def __init__(self) -> None:
        self._waits: set[Wait] = set()
        self._worked_on: set[Wait] = set()
        self._counted_to = 0.0
        self._total = 0.0
        self._unbroken = 0.0

    @contextmanager
    def waiting(self) -> Iterator["Wait"]:
        """One thing that a call waits for, such as a reply's tokens. It is held until work on it is claimed."""
        self._count()
        self._waits.add(wait := Wait(self))
        try:
            yield wait
        finally:
            self._count()
            self._waits.remove(wait)
            self._worked_on.discard(wait)

    @property
    def seconds(self) -> float:
        self._count()
        return self._total

    @property
    def unbroken_seconds(self) -> float:
        """The length of the hold that is going on."""
        self._count()
        return self._unbroken if self._waits else 0.0

    def explains_hang_up(self, held_before: float, began: float) -> bool:
        """Whether a call that began then was kept waiting for long enough that its client gave up."""
        held, lasted = self.seconds - held_before, time.monotonic() - began
        return held >= _LONG_WAIT_SECONDS and (self._unbroken >= _LONG_WAIT_SECONDS or held >= lasted / 2)

    def claim(self, wait: "Wait", seconds: float) -> None:
        until = (now := time.monotonic()) + seconds
        # This runs for every token, and a claim that only goes on changes nothing of the past.
        if not now < wait.worked_on_until <= until and wait in self._waits:
            self._count()
            self._worked_on.add(wait)
        wait.worked_on_until = until

    def _count(self) -> None:
        now, busy_until = time.monotonic(), max((wait.worked_on_until for wait in self._worked_on), default=0.0)
        if self._waits:
            held = max(0.0, now - max(self._counted_to, busy_until))
            self._total += held
            self._unbroken = held + (0.0 if busy_until > self._counted_to else self._unbroken)
        self._counted_to = now


@dataclass(eq=False, slots=True)
class Wait:
    _held: HeldTime
    worked_on_until: float = 0.0

    def working(self, seconds: float = math.inf) -> None:
        """The next so many seconds are spent on this call, and so are the agent's."""
        self._held.claim(self, seconds)
