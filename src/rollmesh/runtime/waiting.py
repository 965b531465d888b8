"""Waiting for something to change, without polling."""

import asyncio


class Changes:
    """Take `next()` before looking at the state, then wait on it, and no change in between is missed."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def next(self) -> asyncio.Event:
        return self._next

    def announce(self) -> None:
        self._next.set()
        self._next = asyncio.Event()
