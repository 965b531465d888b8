"""A large folder of a workspace's files is copied once, and each attempt gets a copy-on-write view of that."""

import asyncio
import contextlib
import hashlib
import os
import shutil
from collections.abc import AsyncIterator, Collection
from pathlib import Path

from rollmesh.executor.files import walk
from rollmesh_runner.launchers.local.workspace.cache import FolderCache

# A smaller folder is copied for each attempt. That takes no longer, and an overlay cannot rename a folder in one step.
_MOST_COPIED_FILES, _MOST_COPIED_BYTES = 300, 16 << 20


@contextlib.asynccontextmanager
async def layer_of(folder: Path, left_out: Collection[Path], cache: FolderCache) -> AsyncIterator[Path | None]:
    """None for a folder that is small."""
    folder = folder.resolve()
    if not (key := await asyncio.to_thread(_key, folder, left_out)):
        yield None
        return
    async with cache.using(key, lambda entry: asyncio.to_thread(_copy, folder, entry / "files", left_out)) as entry:
        yield entry / "files"


def _key(folder: Path, left_out: Collection[Path]) -> str | None:
    """It changes with any of the files."""
    inner = {str(path) for path in left_out if path.is_relative_to(folder)}
    found = [(entry.path, entry.stat(follow_symlinks=False)) for entry in walk(str(folder), inner)]
    if len(found) <= _MOST_COPIED_FILES and sum(status.st_size for _, status in found) <= _MOST_COPIED_BYTES:
        return None
    listing = "\0".join(sorted(f"{path}\0{status.st_size} {status.st_ctime_ns}" for path, status in found))
    return "files-" + hashlib.sha256(os.fsencode(listing)).hexdigest()[:32]


def _copy(folder: Path, target: Path, left_out: Collection[Path]) -> None:
    def ignored(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name) in left_out]

    shutil.copytree(folder, target, symlinks=True, ignore=ignored)
    for entry in walk(str(target)):
        if not entry.is_symlink():
            os.chmod(entry.path, entry.stat().st_mode & 0o777 | (0o755 if entry.is_dir() else 0o644))
