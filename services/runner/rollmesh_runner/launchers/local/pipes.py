"""Reading what an agent writes."""

import asyncio
import os
from collections.abc import Sequence

from rollmesh.runtime.capture import Capture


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
