"""Which call a replica is reading. vLLM does not say when it takes a call up, but it takes them in order."""

from collections import OrderedDict
from collections.abc import Callable


class Line:
    """The calls that have had no token yet. The first is being worked on, and the others wait their turn."""

    def __init__(self) -> None:
        self._calls: OrderedDict[object, Callable[[], None]] = OrderedDict()

    def join(self, call: object, on_turn: Callable[[], None]) -> None:
        self._calls[call] = on_turn
        if len(self._calls) == 1:
            on_turn()

    def leave(self, call: object) -> None:
        if call in self._calls:
            was_first = next(iter(self._calls)) is call
            del self._calls[call]
            if was_first and self._calls:
                next(iter(self._calls.values()))()
