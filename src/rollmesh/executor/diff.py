"""What has changed in a folder, as a unified diff. It is for people to read, and no reward depends on it."""

import difflib
import os
from collections.abc import Iterator, Sequence

from rollmesh.executor import files

Baseline = dict[str, tuple[int, int, bytes | str | None]]
"""By relative path: a file's size, its time, and its content or the path of a copy that stays as it is."""

_SKIPPED = (".git", "__pycache__", ".pytest_cache")
_LARGEST_FILE = 256 << 10
_MOST_KEPT = 32 << 20


def snapshot(folder: str) -> Baseline:
    baseline: Baseline = {}
    room = _MOST_KEPT
    for name, entry, status in _entries(folder):
        content = _content(entry.path) if room > 0 else None
        room -= len(content or b"")
        baseline[name] = status.st_size, status.st_ctime_ns, content
    return baseline


def from_layers(folders: Sequence[str]) -> Baseline:
    """For a folder that began as an overlay of these, each over the one before. Nothing is read until it differs."""
    found = (one for folder in folders for one in _entries(folder))
    return {name: (status.st_size, status.st_ctime_ns, entry.path) for name, entry, status in found}


def changes(folder: str, baseline: Baseline, most_bytes: int) -> str:
    now = {name: (status.st_size, status.st_ctime_ns, entry.path) for name, entry, status in _entries(folder)}
    changed = sorted(name for name in {*now, *baseline} if now.get(name, ())[:2] != baseline.get(name, ())[:2])
    text = ""
    for done, name in enumerate(changed):
        before, after = (_resolved(side[name][2]) if name in side else b"" for side in (baseline, now))
        labels = (f"{mark}/{name}" if name in side else "/dev/null" for mark, side in (("a", baseline), ("b", now)))
        part = _difference(*labels, before=before, after=after)
        if len(text) + len(part) > most_bytes:
            return text + f"{part[: most_bytes - len(text)]}\n[cut here, with {len(changed) - done:,} files to go]\n"
        text += part
    return text


def _difference(*labels: str, before: bytes | None, after: bytes | None) -> str:
    if before is None or after is None or b"\0" in before + after:
        return "" if before == after is not None else f"Binary or large files {' and '.join(labels)} differ\n"
    old, new = (content.decode(errors="replace").splitlines(keepends=True) for content in (before, after))
    lines = list(difflib.unified_diff(old, new, labels[0], labels[1]))
    if not lines and "/dev/null" in labels:
        lines = [f"--- {labels[0]}\n", f"+++ {labels[1]}\n"]
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _entries(folder: str) -> Iterator[tuple[str, os.DirEntry[str], os.stat_result]]:
    for entry in files.walk(folder, _SKIPPED):
        if not entry.is_dir(follow_symlinks=False):
            yield entry.path[len(folder) + 1 :], entry, entry.stat(follow_symlinks=False)


def _resolved(content: bytes | str | None) -> bytes | None:
    return _content(content) if isinstance(content, str) else content


def _content(path: str) -> bytes | None:
    if os.path.islink(path):
        return b"a link to " + os.fsencode(os.readlink(path)) + b"\n"
    content = files.read(path, _LARGEST_FILE + 1)
    return content if content is None or len(content) <= _LARGEST_FILE else None
