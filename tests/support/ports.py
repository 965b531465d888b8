"""Ports for the servers that tests start."""

from collections import deque
from contextlib import ExitStack

from rollmesh.runtime.processes import reserved_ports

_reservations = deque()


def free_ports(count):
    """They stay reserved until long after their test has ended."""
    if len(_reservations) == 64:
        _reservations.popleft().close()
    _reservations.append(ExitStack())
    return _reservations[-1].enter_context(reserved_ports(count))
