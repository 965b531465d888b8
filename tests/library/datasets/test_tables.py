import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmesh.errors import UsageError
from tests.library.datasets.sources import read_saved

ROWS = [
    {"id": "007", "question": 'Café sells 1,200 "big" buns; how many?', "answer": "1.50"},
    {"id": "008", "question": "Two lines:\nwhat is 3*3?", "answer": "NA"},
    {"id": "009", "question": " What is 2 | 2?", "answer": ""},
]


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


SAVED = {
    "plain": table(),
    "lf": table(lineterminator="\n"),
    "byte-order mark": table(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "unicode text": table(delimiter="\t").encode("utf-16"),
    "semicolons": table(delimiter=";"),
    "bars": table(delimiter="|"),
    "declared separator": "sep=;\r\n" + table(delimiter=";"),
    "blank rows": "\n" + table(lineterminator="\r\n\r\n") + ",,\r\n  \r\n",
    "title": "Maths tasks\n" + table(),
    "padded title": "Maths tasks;;\n;;\n" + table(delimiter=";"),
    "title with a comma": "Maths tasks, spring\n" + table(delimiter=";"),
    "notes": "Author,Ann\nExported,2024-01-02\n\n" + table(),
    "trailing separator": table(lineterminator=",\r\n"),
    "spaces in the header": table().replace("id,question,answer", " id ,question ,answer "),
    "gzip": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", ["tasks.csv", "tasks.tsv"])
def test_cells_stay_as_written_however_the_table_was_saved(tmp_path, name, saved):
    assert read_saved(tmp_path, name, SAVED[saved]) == ROWS


@given(
    st.lists(st.lists(st.text('ab1 ,;|\t"\n.?é', max_size=8), min_size=3, max_size=3), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.integers(1, 3),
)
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path, cells, delimiter, width):
    rows = [dict(zip(["question", "answer", "note"][:width], [f"{a}?", b, c], strict=False)) for a, b, c in cells]
    name = "tasks.tsv" if delimiter == "\t" else "tasks.csv"
    options = {"delimiter": delimiter} if width == 1 else {}
    assert read_saved(tmp_path, name, table(rows, delimiter=delimiter), **options) == rows


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        (
            "question\nWhat is 1; or 2?\nWhy; or not?\n",
            [{"question": "What is 1; or 2?"}, {"question": "Why; or not?"}],
        ),
        ("q;a\n1,5 + 1,5;3,0\n2,5 + 1;3,5\n", [{"q": "1,5 + 1,5", "a": "3,0"}, {"q": "2,5 + 1", "a": "3,5"}]),
        ('q, a\n"1, 2", 3\n', [{"q": "1, 2", "a": "3"}]),
        (",q\n0,why\n", [{"": "0", "q": "why"}]),
        ("q,a\n1,2\nq,a\n3,4\n", [{"q": "1", "a": "2"}, {"q": "3", "a": "4"}]),
        ("Sums, spring term\n\nq,a\n1+1,2\n", [{"q": "1+1", "a": "2"}]),
        ('q\ta\n"Hi," she said\t5"\n', [{"q": '"Hi," she said', "a": '5"'}]),
        ("q,a\n" + "x" * 300_000 + ",1\n", [{"q": "x" * 300_000, "a": "1"}]),
    ],
    ids=["one column", "decimal commas", "spaces", "index", "joined files", "title", "unquoted tsv", "long cell"],
)
def test_awkward_tables_are_read(tmp_path, content, rows):
    assert read_saved(tmp_path, "tasks.csv", content) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('q,a\n"two\nlines",1\nWhat is 1,000?,2\n', r"line 4: 3 cell\(s\), but line 1 names 2 .* quotes"),
        ("q,a\nWhat is 1,000?,2\nWhat is 2,000?,3\n", r"line 2: 3 cell\(s\)"),
        ("question\nWhat is 1,000?\nWhat is 2,000?\n", r"line 2: 2 cell\(s\)"),
        ("q,a,b\n1,2,3\n1,2\n", r"line 3: 2 cell\(s\)"),
        ('q,a\n1,2\n"open,3\n4,5\n', "line 3: a quoted cell is not closed"),
        ("q,a,q\n1,2,3\n", "line 1: 2 columns are named 'q'"),
        ("What is 2+2?,4\nWhat is 3+3?,6\n", "line 1: '4' looks like data"),
        ("q,a\n1+1,2\nTotal,2\n", "line 3: the last row is a total"),
        ("q,a\n1,2\ncafé,3\n".encode("cp1252"), "line 3: not UTF-8"),
        ("q,a\n", "has no tasks"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_place_and_cause(tmp_path, content, message):
    with pytest.raises(UsageError, match=rf"tasks\.csv.*{message}"):
        read_saved(tmp_path, "tasks.csv", content)


def test_options_settle_what_the_file_does_not(tmp_path):
    content = "Input:Expected\nq:a\ncafé:2\n".encode("cp1252")
    options = {"format": "csv", "delimiter": ":", "header_line": 2, "encoding": "cp1252"}
    assert read_saved(tmp_path, "tasks.txt", content, **options) == [{"q": "café", "a": "2"}]
