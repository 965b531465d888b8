"""Riding out a full disk, which someone may well clear."""

import asyncio
import shutil
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from rollmesh.config import Config
from rollmesh.limits import MIB

T = TypeVar("T")
LOOK_SECONDS = 0.5


def is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < MIB


def describe_full(folder: Path) -> str:
    disk = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.is_mount())
    return f"the disk at {disk}, which holds {folder}, is full. The run goes on when there is room."


async def wait_for_room(config: Config) -> bool:
    """Whether the run's disk was full, and had room again within `mesh.max_wait_seconds`."""
    folder, seconds = config.run.dir, config.mesh.longest_wait
    if not is_full(folder):
        return False
    give_up = time.monotonic() + seconds
    while (full := is_full(folder)) and time.monotonic() < give_up:
        await asyncio.sleep(LOOK_SECONDS)
    return not full


async def with_room(config: Config, write: Callable[[], Awaitable[T]]) -> T:
    """Repeat a write that fails while the disk is full."""
    while True:
        try:
            return await write()
        except Exception:  # each library has its own exception for a full disk
            if not await wait_for_room(config):
                raise
