"""What a value counts for."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from rollmesh import limits

TEXT = st.text(st.sampled_from('\\u"/\n\0\x1f0ж😀 ') | st.characters(codec="utf-8"))
VALUES = st.recursive(
    TEXT | st.integers() | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=8
)


def unescaped_json(value):
    if isinstance(value, list):
        return "[" + ",".join(map(unescaped_json, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f'"{key}":{unescaped_json(item)}' for key, item in value.items()) + "}"
    return f'"{value}"' if isinstance(value, str) else json.dumps(value)


@settings(max_examples=50)
@given(VALUES)
def test_text_counts_as_its_utf8_wherever_it_lies(value):
    assert limits.counted_bytes(value) == len((value if isinstance(value, str) else unescaped_json(value)).encode())
