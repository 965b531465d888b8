"""Reading and writing JSON that an agent or a model made, which may be nested deeper than Python can recurse."""

import dataclasses
import json
import math
from typing import Any

# Python's own JSON, `repr` and `==` spend a frame on each level, and have 1,000 less what their caller has used.
_READABLE_DEPTH = 900


def read_stored(text: str) -> Any:
    """The value, or else the text itself. NaN and the infinities become strings, as strict JSON cannot spell them."""
    try:
        value = json.loads(text, parse_constant=str, parse_float=_finite_or_text)
    except (ValueError, RecursionError):
        return text
    return text if text.count("[") + text.count("{") > _READABLE_DEPTH and depth_of(value) > _READABLE_DEPTH else value


def depth_of(value: Any) -> int:
    """How many lists, dicts and dataclasses lie one inside the other."""
    depth, level = 0, [value]
    while containers := [inner for item in level if (inner := _contents(item)) is not None]:
        depth, level = depth + 1, [item for inner in containers for item in inner]
    return depth


def fields_of(instance: Any) -> dict[str, Any]:
    """One level of `dataclasses.asdict`, which would recurse through every value in order to copy it."""
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def _contents(value: Any) -> Any:
    if isinstance(value, str | int | float):
        return None
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return value.values()
    return fields_of(value).values() if dataclasses.is_dataclass(value) else None


def _finite_or_text(text: str) -> float | str:
    return number if math.isfinite(number := float(text)) else text
