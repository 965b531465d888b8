"""Checkpoints on disk: each appears whole or not at all, and one that is damaged later is noticed."""

import asyncio
import shutil
import zlib
from collections.abc import Callable, Collection
from pathlib import Path

from pydantic import BaseModel, ValidationError

from rollmesh.errors import RollmeshError
from rollmesh.run.folder import RunFolder, flush_to_disk, write_text
from rollmesh.run.last_checkpoint import note_checkpoint, saved_steps
from rollmesh_learner.backends.threaded import ThreadedBackend
from rollmesh_learner.run.state import RunState

MANIFEST = "rollmesh.json"


class Manifest(BaseModel):
    state: RunState
    checksums: dict[str, int]
    """The CRC-32 of every other file."""


class Checkpoints:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._root = folder / "checkpoints"

    def path(self, step: int) -> Path:
        return self._root / f"step-{step}"

    def steps(self) -> list[int]:
        return saved_steps(self._root)

    async def save(self, state: RunState, backend: ThreadedBackend) -> None:
        partial = self._root / "partial"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            await backend.save(partial)
            await asyncio.to_thread(_seal, partial, state)
            partial.rename(self.path(state.step))
            flush_to_disk(self._root)
            note_checkpoint(self._folder, state.step)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    async def latest(self, warn: Callable[[str], None]) -> RunState | None:
        """The state in the newest checkpoint that is whole. Newer ones are set aside, not deleted."""
        damaged: list[str] = []
        for step in reversed(steps := self.steps()):
            try:
                state = await asyncio.to_thread(_verified, self.path(step))
            except (OSError, ValueError) as error:
                damaged.append(f"{self.path(step)} is damaged ({error})")
                continue
            note_checkpoint(self._folder, step)
            for later in (other for other in steps if other > step):
                aside = self._root / f"damaged-{later}"
                shutil.rmtree(aside, ignore_errors=True)
                self.path(later).rename(aside)
            if damaged:
                warn(f"{'; '.join(damaged)}. Going on from step {step}.")
            return state
        if damaged:
            raise RollmeshError(f"{'; '.join(damaged)}, and there is no other. To start again, use --overwrite.")
        return None

    def keep_only(self, steps: Collection[int]) -> None:
        for step in set(self.steps()) - set(steps):
            # Renamed first, so that a crash never leaves half a checkpoint under a good name.
            doomed = self._root / "partial"
            shutil.rmtree(doomed, ignore_errors=True)
            shutil.rmtree(self.path(step).rename(doomed))


def _seal(folder: Path, state: RunState) -> None:
    files = [file for file in folder.rglob("*") if file.is_file()]
    checksums = {str(file.relative_to(folder)): _checksum(file) for file in files}
    write_text(folder / MANIFEST, Manifest(state=state, checksums=checksums).model_dump_json())
    for path in (*folder.rglob("*"), folder):
        flush_to_disk(path)


def _verified(folder: Path) -> RunState:
    try:
        manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except ValidationError:
        raise ValueError(f"{MANIFEST} cannot be read") from None
    for name, checksum in manifest.checksums.items():
        if _checksum(folder / name) != checksum:
            raise ValueError(f"{name} has changed since it was written")
    return manifest.state


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum
