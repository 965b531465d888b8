"""Model calls that the gateway refused. It keeps no record of one, so the reason travels in Envoy's span."""

import string
from collections.abc import Iterable
from urllib.parse import quote, unquote

from rollmesh.v1.scheduler_pb2 import CallSpan

REFUSAL_HEADER = "x-rollmesh-refusal"
_PREFIX = "refused: "
_MESSAGE_BYTES = 500
_UNESCAPED = " " + string.punctuation.replace("%", "")


def refusal_header(message: str) -> str:
    """The start of a message, in the ASCII that a header can hold."""
    return (_PREFIX + quote(message.encode(errors="replace")[:_MESSAGE_BYTES], _UNESCAPED)).rstrip(" ")


def refusal_message(header: str) -> str:
    """Empty if the header tells of no refusal."""
    if not header.startswith(_PREFIX.rstrip()):
        return ""
    return unquote(header[len(_PREFIX) :], errors="ignore")[:_MESSAGE_BYTES] or "No reason was given."


def refused(spans: Iterable[CallSpan]) -> list[CallSpan]:
    return [span for span in spans if span.refusal]


def describe_refusal(status: int, route: str, message: str) -> str:
    return f"{status} on {route}: {message}"
