"""A folder of Harbor tasks, as rows."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from rollmesh.errors import UsageError
from rollmesh.workspaces import harbor_format as harbor


def task_folders(root: Path) -> list[Path]:
    """In the order of their names. The folder may also be one task."""
    if not root.is_dir():
        raise UsageError(f"{root}: no such folder of Harbor tasks. Paths are relative to the config file's folder.")
    if (root / harbor.TASK_FILE).exists():
        return [root]
    folders = sorted(one for one in root.iterdir() if one.is_dir() and not one.name.startswith((".", "__")))
    for folder in folders:
        if (folder / "instruction.md").exists() and not (folder / harbor.TASK_FILE).exists():
            raise UsageError(f"{folder}: it has an instruction.md, but no {harbor.TASK_FILE}")
    if found := [folder for folder in folders if (folder / harbor.TASK_FILE).exists()]:
        return found
    deeper = next(root.glob(f"*/*/{harbor.TASK_FILE}"), None)
    hint = f" Did you mean {deeper.parents[1]}?" if deeper else ""
    raise UsageError(f"{root}: none of its folders has a {harbor.TASK_FILE}.{hint}")


def unsupported_tasks(root: Path) -> dict[str, list[str]]:
    """By what they need, the names of the tasks that Rollmesh cannot run."""
    found = defaultdict(list)
    for folder in task_folders(root):
        for need in harbor.unsupported(folder, harbor.read_task(folder)):
            found[need].append(folder.name)
    return found


def describe_unsupported(needs: dict[str, list[str]]) -> str:
    def described(need: str, names: list[str]) -> str:
        count = "1 task needs" if len(names) == 1 else f"{len(names):,} tasks need"
        return f"{count} {need} ({', '.join(names[:3])}{', …' if names[3:] else ''})"

    return "; ".join(described(need, names) for need, names in needs.items())


def read_harbor(root: Path, project: Path, skip_unsupported: bool) -> Iterator[bytes]:
    needs = unsupported_tasks(root)
    if needs and not skip_unsupported:
        raise UsageError(
            f"{root}: {describe_unsupported(needs)}, which Rollmesh does not support. To go on without them, write "
            "{harbor: ..., skip_unsupported: true}."
        )
    skipped = {name for names in needs.values() for name in names}
    for folder in task_folders(root):
        if folder.name not in skipped:
            table = harbor.read_task(folder)
            row = {
                "id": folder.name,
                "instruction": harbor.read_instruction(harbor.step_folders(folder, table)[0]),
                "metadata": harbor.plain_metadata(table.metadata),
                # Relative, since a runner may have the project elsewhere.
                "harbor": {"path": os.path.relpath(folder, project), "digest": harbor.task_digest(folder, table)},
            }
            yield json.dumps(row).encode()
