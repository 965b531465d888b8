"""A copy of a run folder becomes a run of its own before it writes anything, so the original is never touched."""

import logging

from rollmesh.config import Config
from rollmesh.run.folder import RunFolder, new_id

log = logging.getLogger(__name__)


def schema_of(run_id: str) -> str:
    return f"rollmesh_{run_id}"


def own_folder(config: Config) -> str | None:
    """Make `run.dir` a run folder that shares nothing with another. Returns what to tell the user, if it did share."""
    folder = RunFolder(config.run.dir)
    folder.create()
    with folder.deciding():
        run_id = folder.open()
        if not folder.is_copy():
            folder.identify(run_id)
            return None
        own_id = new_id()
        if server := config.mesh.database:
            from rollmesh.runtime.database import copy_schema  # SQLAlchemy is slow to import

            copy_schema(server, schema_of(run_id), schema_of(own_id))
        folder.identify(own_id)
    rows = f" Its rows were copied from the schema {schema_of(run_id)} to {schema_of(own_id)}." if server else ""
    notice = f"{folder.path} is a copy, or was moved, so it goes on as a run of its own.{rows}"
    log.info("%s", notice)
    return notice
