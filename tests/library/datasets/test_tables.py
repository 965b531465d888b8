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
        ("question\nParis; France\nRome; Italy\nOslo; Norway\n", "line 1: 'question' may be a title, or the header"),
        ("city\nParis, France\nRome, Italy\n", "line 1: 'city' may be a title, or the header"),
        ("prompt\nred | blue\nWhy? | How?\n1 | 2\n", "line 1: 'prompt' may be a title, or the header"),
        ("What is the capital of France?,Paris\nAnd of Italy?,Rome\n", "line 1: .* may have no header"),
        ("France,Paris\nItaly,Rome\n", "line 1: .* may have no header"),
        ("Which is it?,A\nAnd now?,B\n", "line 1: .* may have no header"),
        ("What is 1+1?\nWhat is 2+2?\n", "line 1: .* may have no header"),
        ("word\napple\nword\npear\n", "line 3: this row equals the header"),
        ("input,output\nup,down\ninput,output\n", "line 3: this row equals the header"),
        ("question,answer\n,kg\nHow heavy?,2\nAnd this?,3\n", "line 2: .* looks like units"),
        ("question,answer\n(text),(m/s^2)\nHow fast?,2\n", "line 2: .* looks like units"),
        ("item,heat\ntext,°C\nice,0\nsteam,100\n", "line 2: .* looks like units"),
        ("Input,Output\nquestion,answer\nParis,France\n", "line 2: .* second row of the header"),
        ("Task,,Result\nid,question,answer\n1,Why?,2\n2,How?,3\n", "line 2: .* second row of the header"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_place_and_cause(tmp_path, content, message):
    with pytest.raises(UsageError, match=rf"tasks\.csv.*{message}"):
        read_saved(tmp_path, "tasks.csv", content)


@pytest.mark.parametrize(
    ("content", "line", "first", "count"),
    [
        ("question\nParis; France\nRome; Italy\nOslo; Norway\n", 1, {"question": "Paris; France"}, 3),
        ("english,french\ncat,chat\ndog,chien\n", 1, {"english": "cat", "french": "chat"}, 2),
        ("word\nword\napple\n", 1, {"word": "word"}, 2),
        ("q,a\nunit,kg\nWhy?,1\nHow?,2\n", 1, {"q": "unit", "a": "kg"}, 3),
        ("Input,Output\nquestion,answer\nParis,France\n", 2, {"question": "Paris", "answer": "France"}, 1),
    ],
)
def test_header_line_settles_each_doubt(tmp_path, content, line, first, count):
    tasks = read_saved(tmp_path, "tasks.csv", content, header_line=line)
    assert (tasks[0], len(tasks)) == (first, count)


@pytest.mark.parametrize(
    "content",
    [
        "question,answer\nSay hello,hello\nWhat is 1+1?,2\nWhat is 2+2?,4\n",
        "Frage;Antwort\nWas ist 1+1?;2\nUnd 2+2?;4\nUnd 3+3?;6\n",
        "country,capital\nFrance,Paris\nItaly,Rome\nNorway,Oslo\n",
        "Question,Answer\nFrance,Paris\nItaly,Rome\nNorway,Oslo\n",
        "expression,answer\n2+2,4\n3*3,9\n7-1,6\n",
        "问题,答案\n一加一？,2\n二加二？,4\n三加三？,6\n",  # noqa: RUF001
    ],
)
def test_plain_table_raises_no_doubt(tmp_path, content):
    assert len(read_saved(tmp_path, "tasks.csv", content)) == 3


def test_skipped_repeat_of_the_header_is_named(tmp_path, caplog):
    assert len(read_saved(tmp_path, "tasks.csv", "q,a\n1,2\nq,a\n3,4\n")) == 2
    assert "line 3 repeats the header" in caplog.text


def test_options_settle_what_the_file_does_not(tmp_path):
    content = "Input:Expected\nq:a\ncafé:2\n".encode("cp1252")
    options = {"format": "csv", "delimiter": ":", "header_line": 2, "encoding": "cp1252"}
    assert read_saved(tmp_path, "tasks.txt", content, **options) == [{"q": "café", "a": "2"}]
