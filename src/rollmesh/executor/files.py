"""Work on a sandbox's files. The agent may have left anything at any path, so nothing here waits on one."""

import contextlib
import fnmatch
import io
import os
import shutil
import stat
import tarfile
from collections.abc import Collection, Iterator, Mapping, Sequence


def unpack(archive: bytes, path: str, owner: Sequence[int] | None) -> None:
    """Into a folder, over what is there. Only the runner and `pack` make these archives."""

    def prepared(member: tarfile.TarInfo) -> tarfile.TarInfo:
        target = os.path.join(path, member.name)
        # A link is replaced, and never written through.
        if os.path.lexists(target) and not (member.isdir() and stat.S_ISDIR(os.lstat(target).st_mode)):
            remove(target)
        if owner:
            member.uid, member.gid = owner
        return member

    os.makedirs(path, exist_ok=True)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extraction_filter = lambda member, _: member
        tar.extractall(path, map(prepared, tar), numeric_owner=True)


def pack(base: str, paths: Mapping[str, Sequence[str]], most_bytes: int) -> bytes:
    """Those of the absolute paths that exist under `base`, each without the names that match its patterns."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for path, patterns in paths.items():

            def wanted(member: tarfile.TarInfo, patterns: Sequence[str] = patterns) -> tarfile.TarInfo | None:
                if member.isdev() or any(fnmatch.fnmatch(f"/{member.name}", f"*/{one}") for one in patterns):
                    return None
                if buffer.tell() + member.size > most_bytes:
                    raise OSError(f"there are more than {most_bytes >> 20:,} MiB to carry to the verifier")
                return member

            # Behind a link, the path would be unpacked wherever the agent had aimed that.
            if os.path.lexists(base + path) and os.path.realpath(parent := os.path.dirname(base + path)) == parent:
                tar.add(base + path, path, filter=wanted)
    return buffer.getvalue()


def read(path: str, most_bytes: int, unless_locked: bool = False) -> bytes | None:
    """None unless it is a plain file. One that its owner may not write to may have kept out a later writer."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        mode = os.fstat(descriptor).st_mode
        is_locked = unless_locked and not mode & stat.S_IWUSR
        return os.read(descriptor, most_bytes) if stat.S_ISREG(mode) and not is_locked else None
    finally:
        os.close(descriptor)


def make_folder(path: str) -> str:
    """Returns where it really is."""
    os.makedirs(path, exist_ok=True)
    return os.path.realpath(path)


def remove(path: str) -> None:
    if stat.S_ISDIR(os.lstat(path).st_mode):
        shutil.rmtree(path)
    else:
        os.unlink(path)


def clear(folder: str, mode: int | None) -> None:
    os.makedirs(folder, exist_ok=True)
    for name in os.listdir(folder):
        remove(os.path.join(folder, name))
    if mode is not None:
        os.chown(folder, os.getuid(), os.getgid())
        os.chmod(folder, mode)


def give(folder: str, owner: Sequence[int], with_contents: bool) -> None:
    for path in [folder, *(entry.path for entry in walk(folder) if with_contents)]:
        os.lchown(path, *owner)


def cut_links(folders: Sequence[str], targets: Sequence[str]) -> None:
    """An answer that is a link to the expected one would pass any comparison with it."""
    links = [entry.path for folder in folders for entry in walk(folder) if entry.is_symlink()]
    links += filter(os.path.islink, folders)
    for link, end in [(link, os.path.realpath(link)) for link in links]:
        if any(os.path.commonpath([end, target]) == target for target in targets):
            os.unlink(link)


def walk(folder: str, skipped: Collection[str] = ()) -> Iterator[os.DirEntry[str]]:
    """All that is in a folder but for the `skipped` names and paths. It follows no link."""
    waiting = [folder]
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if entry.name not in skipped and entry.path not in skipped:
                    waiting += [entry.path] if entry.is_dir(follow_symlinks=False) else []
                    yield entry


def find_user(spec: str) -> tuple[int, int, str]:
    """The user's ID, group and home, from `user` or `user:group`, by name or by number."""
    name, _, group = spec.partition(":")
    found = next((row for row in _table("/etc/passwd") if len(row) > 5 and name in (row[0], row[2])), None)
    if not found and not name.isdecimal() and name != "root":
        raise OSError(f"the image has no user {name!r}")
    number = 0 if name == "root" else name
    uid, gid, home = (found[2], found[3], found[5]) if found else (number, number, "/root" if not number else "/")
    groups = {row[0]: row[2] for row in _table("/etc/group") if len(row) > 2}
    if group and not group.isdecimal() and group not in groups:
        raise OSError(f"the image has no group {group!r}")
    return int(uid), int(groups.get(group, group) or gid), home


def _table(file: str) -> list[list[str]]:
    return [line.split(":") for line in (read(file, 1 << 20) or b"").decode(errors="replace").splitlines()]
