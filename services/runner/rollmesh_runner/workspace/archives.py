"""Files of the runner's, packed for a sandbox."""

import io
import os
import tarfile
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from rollmesh import limits
from rollmesh.errors import UsageError


def of_folder(folder: Path, left_out: Collection[Path] = (), as_scripts: bool = False) -> bytes:
    """With `as_scripts`, links are followed, and each .sh file is made fit to run, however it was saved."""
    buffer, root = io.BytesIO(), folder.resolve()
    with tarfile.open(fileobj=buffer, mode="w", dereference=as_scripts) as tar:
        for parent, folders, files in os.walk(root, followlinks=as_scripts):
            folders[:] = [name for name in folders if Path(parent, name) not in left_out]
            for path in sorted(Path(parent, name) for name in (*folders, *files)):
                if path not in left_out and (member := tar.gettarinfo(path, str(path.relative_to(root)))):
                    if buffer.tell() + member.size > limits.ARCHIVE_BYTES:
                        raise UsageError(
                            f"{folder} is over {limits.ARCHIVE_BYTES // limits.MIB} MiB, too much to copy in"
                        )
                    _add(tar, member, path.read_bytes() if member.isreg() else b"", as_scripts)
    return buffer.getvalue()


def of_files(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.mtime = int(time.time())
            _add(tar, member, content, as_scripts=True)
    return buffer.getvalue()


def _add(tar: tarfile.TarFile, member: tarfile.TarInfo, content: bytes, as_scripts: bool) -> None:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    member.mode |= 0o755 if member.isdir() else 0o644
    if as_scripts and member.name.endswith(".sh"):
        content = content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        member.mode |= 0o111
    member.size = len(content)
    tar.addfile(member, io.BytesIO(content))
