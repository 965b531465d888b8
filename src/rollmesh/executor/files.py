"""Work on a sandbox's files. The agent may have left anything at any path, so nothing here waits on one."""

import contextlib
import fnmatch
import io
import os
import shutil
import stat
import tarfile
from collections.abc import Collection, Iterator, Mapping, Sequence

_NOT_THE_AGENTS = ("/proc", "/sys", "/tests", "/rollmesh/host", "/rollmesh/files", "/opt/agent")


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
    with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
        tar.extraction_filter = lambda member, _: member
        tar.extractall(path, map(prepared, tar), numeric_owner=True)


def pack(base: str, paths: Mapping[str, Sequence[str]], most_bytes: int) -> bytes:
    """Those of the absolute paths that exist under `base`, each without the names that match its patterns."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:") as tar:
        for path, patterns in paths.items():
            for file in _files_at(base + path):
                name = file.removeprefix(base)
                left_out = any(fnmatch.fnmatch(f"{name}/", f"*/{one.strip('/')}/*") for one in patterns)
                if left_out or not (member := _member(file, name)):
                    continue
                if buffer.tell() + member.size > most_bytes:
                    raise OSError(f"there are more than {most_bytes >> 20:,} MiB to carry to the verifier")
                with open(file, "rb") if member.isreg() else contextlib.nullcontext() as content:
                    tar.addfile(member, content)
    return buffer.getvalue()


def _files_at(path: str) -> list[str]:
    # Behind a link, the path would be unpacked wherever the agent had aimed that.
    if not os.path.lexists(path) or os.path.realpath(parent := os.path.dirname(path)) != parent:
        return []
    return [path, *(() if os.path.islink(path) else (entry.path for entry in walk(path)))]


def _member(file: str, name: str) -> tarfile.TarInfo | None:
    """`TarFile.add` would look up the owner's name, for which the C library loads code that the image names."""
    status, member = os.lstat(file), tarfile.TarInfo(name.lstrip("/"))
    kinds = {stat.S_IFREG: tarfile.REGTYPE, stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}
    if not (kind := kinds.get(stat.S_IFMT(status.st_mode))):
        return None
    member.type, member.mode, member.mtime = kind, stat.S_IMODE(status.st_mode), status.st_mtime
    member.uid, member.gid = status.st_uid, status.st_gid
    member.size = status.st_size if member.isreg() else 0
    member.linkname = os.readlink(file) if member.issym() else ""
    return member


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


def give(folder: str, owner: Sequence[int], with_contents: bool, only_if_empty: bool = False) -> None:
    if only_if_empty and os.listdir(folder):
        return
    for path in [folder, *(entry.path for entry in walk(folder) if with_contents)]:
        os.lchown(path, *owner)


def cut_links(folders: Sequence[str], targets: Sequence[str], since: float) -> None:
    """Those made since then. An answer that is a link to the expected one would pass any comparison with it."""
    links = {entry.path for folder in folders for entry in walk(folder, _NOT_THE_AGENTS) if entry.is_symlink()}
    for link, end in [(link, os.path.realpath(link)) for link in links if os.lstat(link).st_ctime >= since]:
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
