"""Waiting without polling, and cutting a wait short."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import TypeVar

T = TypeVar("T")


class Changes:
    """Take `next()` before looking at the state, then wait on it, and no change in between is missed."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def next(self) -> asyncio.Event:
        return self._next

    def announce(self) -> None:
        self._next.set()
        self._next = asyncio.Event()


async def first_of(*work: Awaitable[T]) -> T:
    """The outcome of whichever ends first. The others are cancelled, and have ended when this returns."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class InterruptError(Exception):
    """Raised by a block that its Interrupter cut short."""


class Interrupter:
    """Cuts work short without cancelling the task that does it."""

    def __init__(self) -> None:
        self._blocks: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def block(self) -> AsyncIterator[None]:
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._blocks.add(deadline)
                yield
        except TimeoutError:
            if deadline.expired():
                raise InterruptError from None
            raise
        finally:
            self._blocks.discard(deadline)

    def interrupt(self) -> None:
        for deadline in self._blocks:
            if not deadline.expired():
                deadline.reschedule(0)


class Occupancy:
    """Counts who is inside a `with` block, so that another task can wait for it to be empty."""

    def __init__(self) -> None:
        self._inside = 0
        self._empty = asyncio.Event()
        self._empty.set()

    def __enter__(self) -> None:
        self._inside += 1
        self._empty.clear()

    def __exit__(self, *_error: object) -> None:
        self._inside -= 1
        if not self._inside:
            self._empty.set()

    async def emptied(self) -> None:
        while self._inside:
            await self._empty.wait()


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
