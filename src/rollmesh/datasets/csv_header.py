"""Whether a table's header is one. A row is neither lost nor made a task on a guess."""

import re
from collections.abc import Collection, Sequence

Row = list[str]

_USUAL_WORDS = set(
    """answer category choice class code col column comment completion content context correct description difficulty
    example expected feature field gold ground hint id idx index input instruction key label level message name note
    option output problem prompt query question reference reply request response result reward score sentence solution
    source split subject summary system target task test text title topic truth type url user value word""".split()  # noqa: SIM905
)


def like_a_name(cell: str) -> bool:
    return bool(re.fullmatch(r"(?:[^\W\d][\w./()%#-]*(?: [\w./()%#-]+){0,3}(?<!\.))?", cell.strip()))


def is_usual(cell: str, known: Collection[str] = ()) -> bool:
    """Whether tasks' fields are often called so, or the config calls one so."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", cell)
    if cell.strip() in known or re.fullmatch(r"[a-z]+(_[a-z]+)+", cell.strip()):
        return True
    return like_a_name(cell) and 0 < len(words) <= 2 and any(w.lower().removesuffix("s") in _USUAL_WORDS for w in words)


def names_columns(header: Row, rows: Sequence[Row], known: Collection[str]) -> bool:
    return not rows or any(is_usual(cell, known) for cell in header) or stands_out(header, rows)


def stands_out(header: Row, rows: Sequence[Row]) -> bool:
    """Whether a cell is unlike all below it, and none is a number or a sentence among others."""
    columns = [(_shape(cell), below) for cell, below in zip(header, _shapes(header, rows), strict=True) if cell.strip()]
    among_data = any(shape in ("number", "sentence") and shape in below for shape, below in columns)
    return not among_data and any(below and shape not in below for shape, below in columns)


def continues_header(row: Row, below: Sequence[Row]) -> bool:
    """Whether the row under the header holds units, or more names, where the others hold data."""
    cells = [cell.strip() for cell in row if cell.strip()]
    if not below or not all(is_usual(cell) or _like_a_unit(cell) for cell in cells):
        return False
    if len(cells) > 1 and all(map(is_usual, cells)):
        return not any(all(map(is_usual, other)) for other in below)
    if all(cell[0] in "([" for cell in cells) and not any(other[0].startswith(("(", "[")) for other in below):
        return True
    over = (shapes for cell, shapes in zip(row, _shapes(row, below), strict=True) if cell.strip())
    return len(below) > 1 and len(row) > 1 and any(shapes and shapes <= {"number", "sentence"} for shapes in over)


def _like_a_unit(cell: str) -> bool:
    """Such as `kg`, `°C`, `(m/s^2)` or `free text`."""
    return bool(re.fullmatch(r"[(\[][^\d\s].{0,20}[)\]]|(?:[^\d\s?+=*]|(?<=[m^s])-?\d){1,12}|[a-z]+ [a-zA-Z]+", cell))


def _shapes(header: Row, rows: Sequence[Row]) -> list[set[str]]:
    """For each of the header's columns, the shapes of its cells."""
    columns = ([row[index] for row in rows if index < len(row)] for index in range(len(header)))
    return [{_shape(cell) for cell in column if cell.strip()} for column in columns]


def _shape(cell: str) -> str:
    cell = cell.strip()
    if re.fullmatch(r"[-+$€£]?[\d.,]*\d[\d.,]*%?", cell):
        return "number"
    if not like_a_name(cell):
        return "sentence"
    return "letter" if len(cell) == 1 else "capitalised" if cell[0].isupper() else "word"
