"""Noticing that a project's code has changed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

import watchfiles

from rollmesh.config import Config
from rollmesh.run.folder import RunFolder

# Not .txt, .json or .log: a runner's own output may be kept in the project.
_CODE = {".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".yaml", ".yml", ".toml", ".md", ".jinja", ".j2"}


@contextlib.asynccontextmanager
async def watching(config: Config, config_file: Path) -> AsyncIterator[asyncio.Event]:
    """An event that is set at each change."""
    changed, stop, usual = asyncio.Event(), asyncio.Event(), watchfiles.DefaultFilter()

    def is_code(change: watchfiles.Change, name: str) -> bool:
        path = Path(name)
        return path.suffix in _CODE and usual(change, name) and not any(RunFolder(up).is_run() for up in path.parents)

    async def watch() -> None:
        places = {config.project, config_file.absolute()}
        async for _ in watchfiles.awatch(*places, watch_filter=is_code, stop_event=stop, ignore_permission_denied=True):
            changed.set()

    watcher = asyncio.create_task(watch())
    try:
        yield changed
    finally:
        stop.set()
        await watcher
