"""Opening a file as text."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from rollmesh.errors import UsageError

_OTHER_FORMATS = {
    b"PAR1": "this is a Parquet file. Name it .parquet, or set `format: parquet`.",
    b"PK\x03\x04": "this is a zip archive or a workbook, not text. Unpack it, or save it as CSV.",
}


@contextmanager
def open_text(file: Path, encoding: str | None) -> Iterator[TextIO]:
    """The file's text, unzipped, with its line ends as they are. A byte that isn't text becomes a lone surrogate."""
    try:
        with file.open("rb") as raw:
            # fsspec, pyarrow and xopen trust a name's `.gz`, which stays when a download is unzipped on the way.
            content = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            head = content.peek(4)[:4]
            if head in _OTHER_FORMATS:
                raise UsageError(f"{file}: {_OTHER_FORMATS[head]}")
            check_is_content(file, content.peek(64))
            # `open` has no codec that tells UTF-8 from UTF-16, which Excel and PowerShell write.
            encoding = json.detect_encoding(head) if encoding in (None, "utf-8") else encoding
            with io.TextIOWrapper(content, encoding, "surrogateescape", newline="") as text:
                yield text
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{file}: the gzip data is damaged or cut short ({error})") from None
    except UnicodeError:
        raise UsageError(f"{file}: not valid {encoding}. Save it as UTF-8, or set the source's `encoding`.") from None
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}") from None


def check_is_content(file: Path, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise UsageError(f"{file}: this is a Git LFS pointer, not the data. Run: git lfs pull")


def not_utf8(place: str) -> UsageError:
    return UsageError(f"{place}: not UTF-8. Save the file as UTF-8, or set the source's `encoding`, such as cp1252.")
