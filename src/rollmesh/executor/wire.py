"""A message between the runner and the executor: two lengths, a JSON object, and bytes."""

import json
import struct
from typing import Any

LENGTHS = struct.Struct(">IQ")
INTERRUPT = "interrupt"
"""The one request that may come while another is being served. It gets no reply of its own."""


def encode(fields: dict[str, Any], payload: bytes = b"") -> list[bytes]:
    text = json.dumps(fields).encode()
    return [LENGTHS.pack(len(text), len(payload)) + text, payload]
