"""Writing to the terminal. Text from models, agents and tasks is shown, never obeyed."""

import dataclasses
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """The text with its control characters spelled out, so that it cannot move the cursor or recolour the screen."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str = "") -> None:
    print(harmless(text), flush=True)


def print_json(value: Any, one_line: bool = False) -> None:
    print(json.dumps(value, indent=None if one_line else 2, default=dataclasses.asdict), flush=True)


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def covering(mean: float | None, covered: int, rollouts: int) -> str:
    """A mean that leaves rollouts out says so."""
    return number(mean) + (f" on {covered:,} of {rollouts:,}" if 0 < covered < rollouts else "")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60} h {minutes % 60} min"
        if minutes >= 60
        else f"{minutes} min {rest} s"
        if minutes
        else f"{rest} s"
    )


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
