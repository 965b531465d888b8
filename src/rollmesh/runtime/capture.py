"""Keeping a bounded amount of what a process writes."""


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
