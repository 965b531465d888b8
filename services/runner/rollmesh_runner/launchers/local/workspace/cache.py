"""Unpacked images and large workspaces, shared by all of a user's runs on this machine."""

import asyncio
import contextlib
import fcntl
import os
import shutil
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import IO, Any

from rollmesh.config.sandbox import SandboxConfig
from rollmesh.errors import UsageError
from rollmesh.executor.files import walk

_GIGABYTE = 1e9
_POLL_SECONDS = 0.1


def cache_folder(settings: SandboxConfig) -> Path:
    return settings.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rollmesh"


class FolderCache:
    """An entry appears whole or not at all. Its users hold a shared lock, which keeps it from being dropped."""

    def __init__(self, settings: SandboxConfig) -> None:
        # A folder of its own, which only its owner may enter, since an image may hold setuid programs.
        self._root = cache_folder(settings) / "layers"
        self._most_bytes = settings.cache_gigabytes * _GIGABYTE
        self._making: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def using(self, key: str, make: Callable[[Path], Awaitable[None]]) -> AsyncIterator[Path]:
        """`make` fills a folder, if no process has yet."""
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        async with _locked(self._root / f"{key}.used", fcntl.LOCK_SH) as used:
            os.utime(used.fileno())
            if not (self._root / key).exists():
                async with self._making.setdefault(key, asyncio.Lock()), _locked(self._root / f"{key}.making"):
                    if not (self._root / key).exists():
                        await self._make(key, make)
            yield self._root / key

    async def _make(self, key: str, make: Callable[[Path], Awaitable[None]]) -> None:
        partial = self._root / f"{key}.partial"
        await asyncio.to_thread(remove_tree, partial)
        try:
            partial.mkdir()
            await make(partial)
            if (size := await asyncio.to_thread(_size_of, partial)) > self._most_bytes:
                raise UsageError(
                    f"sandbox.cache_gigabytes: one image or workspace alone takes {size / _GIGABYTE:.3g} GB"
                )
            (partial / "size").write_text(str(size))
            partial.rename(self._root / key)
        finally:
            await asyncio.to_thread(remove_tree, partial)
        await asyncio.to_thread(self._shrink)

    def _shrink(self) -> None:
        sizes = {}
        for used in sorted(self._root.glob("*.used"), key=lambda used: used.stat().st_mtime_ns):
            with contextlib.suppress(FileNotFoundError):
                sizes[used] = int((used.with_suffix("") / "size").read_text())
        excess = sum(sizes.values()) - self._most_bytes
        for used, size in sizes.items():
            if excess > 0:
                with contextlib.suppress(BlockingIOError, FileNotFoundError), open(used) as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove_tree(used.with_suffix("").rename(used.with_suffix(".partial")))
                    excess -= size


@contextlib.asynccontextmanager
async def _locked(file: Path, kind: int = fcntl.LOCK_EX) -> AsyncIterator[IO[Any]]:
    with open(file, "a") as lock:
        while True:
            try:
                fcntl.flock(lock, kind | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                await asyncio.sleep(_POLL_SECONDS)
        yield lock


def _size_of(folder: Path) -> int:
    return sum(entry.stat(follow_symlinks=False).st_blocks * 512 for entry in walk(str(folder)))


def remove_tree(folder: Path) -> None:
    """Also one with folders that their owner may not write to, as images have."""
    for entry in walk(str(folder)):
        if entry.is_dir(follow_symlinks=False):
            with contextlib.suppress(OSError):
                os.chmod(entry.path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
