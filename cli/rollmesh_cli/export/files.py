"""Writing a run's data to a file."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rollmesh.client.views import RolloutDetail, log_lines
from rollmesh.errors import UsageError


def write_lines(file: Path, rows: Iterable[dict[str, Any]]) -> int:
    """Write JSONL. A file that is already there is replaced only once the new one is whole."""
    partial = file if file.exists() and not file.is_file() else file.with_name(f".{file.name}.partial")
    try:
        with partial.open("w") as stream:
            count = sum(1 for row in rows if stream.write(f"{json.dumps(row)}\n"))
        if partial != file:
            partial.replace(file)
    except OSError as error:
        raise UsageError(f"{file}: cannot write it ({error.strerror})") from None
    finally:
        if partial != file:
            partial.unlink(missing_ok=True)
    return count


def make_log_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--log {folder}: {error.strerror}") from None


def write_log(folder: Path, rollout: RolloutDetail) -> None:
    write_lines(folder / f"{rollout.id}.jsonl", log_lines(rollout))
