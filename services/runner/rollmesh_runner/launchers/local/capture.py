"""Keeping a bounded amount of what an agent writes."""

import asyncio
import os
from collections.abc import Sequence


class Capture:
    """Keeps the start and the end of a stream, since the start says what was tried and the end how it went."""

    def __init__(self, limit: int) -> None:
        self._half = (limit + 1) // 2
        self._head = bytearray()
        self._tail = bytearray()
        self.dropped = 0

    def add(self, data: bytes) -> None:
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        excess = max(0, len(self._tail) - self._half)
        del self._tail[:excess]
        self.dropped += excess

    def text(self) -> str:
        gap = f"\n[{self.dropped:,} bytes left out]\n".encode() if self.dropped else b""
        return (self._head + gap + self._tail).decode(errors="replace")


class Pipe:
    """A pipe whose content flows into captures. Give `write_end` to a process, then close it."""

    def __init__(self, captures: Sequence[Capture]) -> None:
        self._captures = captures
        self._read_end, self.write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        asyncio.get_running_loop().add_reader(self._read_end, self._read)

    def _read(self) -> bool:
        try:
            data = os.read(self._read_end, 1 << 20)
        except BlockingIOError:
            return False
        if not data:
            asyncio.get_running_loop().remove_reader(self._read_end)
        for capture in self._captures:
            capture.add(data)
        return bool(data)

    def close(self) -> None:
        """Take what is left. One read empties a pipe, so a writer that has escaped cannot keep us here."""
        self._read()
        asyncio.get_running_loop().remove_reader(self._read_end)
        os.close(self._read_end)
