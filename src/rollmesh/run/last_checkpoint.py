"""The step that a run last saved, noted outside `checkpoints/`, so that a resume notices if that has gone."""

import contextlib
import re
from pathlib import Path

from rollmesh.errors import UsageError
from rollmesh.run.folder import RunFolder, write_text

_FILE = "last_checkpoint"


def saved_steps(checkpoints: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", folder.name) for folder in checkpoints.glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


def note_checkpoint(folder: RunFolder, step: int) -> None:
    # On a full disk the note stays behind, which refuses nothing.
    with contextlib.suppress(OSError):
        write_text(folder / _FILE, f"{step}\n")


def require_last_checkpoint(folder: RunFolder) -> None:
    """Refuse a resume that would go back further than a crash does, and drop the steps since."""
    newest = max(saved_steps(folder / "checkpoints"), default=0)
    if (last := _noted(folder)) > newest:
        raise UsageError(
            f"{folder.path}/checkpoints/step-{last} is missing, and the newest checkpoint there is "
            f"{f'step {newest}' if newest else 'none'}. Put it back, or start again with --overwrite. "
            f"To drop the steps after {newest} and go on, write {newest} in {folder / _FILE}."
        )
    note_checkpoint(folder, newest)


def _noted(folder: RunFolder) -> int:
    if not (folder / _FILE).exists():
        return _inferred(folder)
    try:
        return int((folder / _FILE).read_bytes())
    except ValueError:
        raise UsageError(f"{folder / _FILE}: this must hold the number of a step, and nothing else") from None


def _inferred(folder: RunFolder) -> int:
    """An earlier release kept no note. It saved at its end, before each validation, and every so many steps."""
    if not (steps := [line["step"] for line in folder.lines("metrics.jsonl")]):
        return 0
    every = folder.stored_settings().get("run", {}).get("checkpoint_every")
    # A crash may have come between the last step's line and its checkpoint.
    regular = (steps[-1] - 1) // every * every if every else 0
    final = int((folder.summary().get("checkpoint") or "0").rpartition("-")[2])
    newest = max(regular, final, *(line["step"] for line in folder.lines("validation.jsonl")), 0)
    return 0 if (folder / f"checkpoints/damaged-{newest}").exists() else int(newest)
