import gzip
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmesh import limits
from rollmesh.datasets import json_reader, open_splits
from rollmesh.errors import UsageError
from tests.library.datasets.sources import config_of, read_saved, write

ROWS = [
    {"question": "Café\u2028☕?", "answer": "007", "when": "2024-01-02", "big": 2**80 + 1},
    {"answer": 1.0, "question": {"nested": [1, None, True]}},
    {"question": "no answer"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FORMS = {
    "lines": LINES,
    "array": json.dumps(ROWS, ensure_ascii=False),
    "indented array": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}
SAVED = {
    "plain": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("form", FORMS)
def test_rows_arrive_exactly_as_written_however_the_file_was_saved(tmp_path, form, saved):
    for name in ("tasks.jsonl", "tasks.JSON", "tasks.jsonl.gz"):
        assert repr(read_saved(tmp_path, name, SAVED[saved](FORMS[form]))) == repr(ROWS)


@given(st.lists(st.dictionaries(st.text(max_size=4), VALUES, max_size=3), min_size=1, max_size=4), st.integers(1, 40))
def test_an_array_reads_the_same_wherever_its_chunks_end(tmp_path, monkeypatch, rows, chunk):
    monkeypatch.setattr(json_reader, "_CHUNK", chunk)
    assert repr(read_saved(tmp_path, "tasks.json", json.dumps(rows, indent=chunk % 2 or None))) == repr(rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n\n{"a": "open\n', r"line 3: not valid JSON \(unterminated string at column 7\)"),
        ('{\n{"a": 1}\n', r"line 1: not valid JSON"),
        ('{"a": 1}\n{"a": 1}{"a": 2}\n', r"line 2: not valid JSON \(extra data at column 9\)"),
        ('{"a": 1}\n[1]\n', "line 2: a task must be a JSON object, not a list"),
        ('{"a": NaN}\n', "line 1: .*no NaN; write null"),
        ('{"a": 1e999}\n', "line 1: not valid JSON"),
        ('{"a": "\\ud83d"}\n', "line 1: not valid JSON.*surrogate"),
        ('{"a": ' + "[" * 200 + "]" * 200 + "}", "line 1: .*nested at most"),
        ('[{"a": ' + "[" * 5000 + "]" * 5000 + "}]", "line 1: .*nested"),
        (b'{"a": 1}\n{"a": "caf\xe9"}\n', "line 2: not UTF-8.*encoding"),
        ('[\n{"a": 1},\n{"a": 2}\n{"a": 3}]', "line 4: not valid JSON .expecting ',' or ']' at column 1"),
        ('[\n{"a": 1},\n "two"]', "line 3: a task must be a JSON object, not a string"),
        ('[\n{"a": 1},\n{"a": 2}', "line 3: .*ends before"),
        ('[{"role": "user"}]\n[{"role": "user"}]', "line 2: more follows the array"),
        ("", "has no tasks"),
        ("[]", "has no tasks"),
        (gzip.compress(LINES.encode(), mtime=0)[:-9], "gzip data is damaged"),
        (LINES.encode("utf-16")[:-1], "not valid utf-16"),
        (b"PAR1\0\0", "Parquet"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: repr(value)[:30],
)
@pytest.mark.parametrize("chunk", [7, 1 << 20])
def test_a_bad_file_is_refused_with_its_place_and_cause(tmp_path, monkeypatch, chunk, content, message):
    monkeypatch.setattr(json_reader, "_CHUNK", chunk)
    with pytest.raises(UsageError, match=rf"tasks\.jsonl.*{message}"):
        read_saved(tmp_path, "tasks.jsonl", content)


def test_another_encoding_can_be_named(tmp_path):
    assert read_saved(tmp_path, "t.jsonl", '{"a": "é€"}'.encode("cp1252"), encoding="cp1252") == [{"a": "é€"}]


def test_a_wrapped_list_is_not_taken_for_one_task(tmp_path):
    wrapped = json.dumps({"version": 1, "data": ROWS})
    with pytest.raises(UsageError, match="field: data"):
        read_saved(tmp_path, "tasks.json", wrapped)
    with pytest.raises(UsageError, match="field: data"):
        read_saved(tmp_path, "tasks.json", wrapped.replace("[", "[\n", 1))
    assert read_saved(tmp_path, "tasks.json", wrapped, field="data") == ROWS
    assert read_saved(tmp_path, "tasks.json", f"[{wrapped}]") == [json.loads(wrapped)]
    with pytest.raises(UsageError, match="no list at 'version'"):
        read_saved(tmp_path, "tasks.json", wrapped, field="version")


@pytest.mark.parametrize("form", ["{}\n{{}}", "[{},\n{{}}]"])
def test_a_large_task_is_read_and_one_over_the_limit_is_refused(tmp_path, form):
    large = {"text": "x" * (3 * limits.MIB)}
    assert read_saved(tmp_path, "tasks.jsonl", form.format(json.dumps(large))) == [large, {}]
    with pytest.raises(UsageError, match="line 1: a task may be at most 16 MiB"):
        read_saved(tmp_path, "tasks.jsonl", form.format(json.dumps({"text": "x" * limits.TASK_BYTES})))


def test_rows_are_not_kept_in_memory_and_outlive_an_edit_of_their_file(tmp_path):
    write(tmp_path, {"tasks.jsonl": "".join(f'{{"n": {n}, "text": "{"x" * 150}"}}\n' for n in range(30_000))})
    config = config_of(tmp_path, train="tasks.jsonl")
    tracemalloc.start()
    tasks = open_splits(config)["train"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    write(tmp_path, {"tasks.jsonl": ""})
    assert peak < limits.MIB
    assert (len(tasks), tasks[12_345]["n"], tasks[-1]["n"]) == (30_000, 12_345, 29_999)
    with pytest.raises(IndexError):
        tasks[30_000]
