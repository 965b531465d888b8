"""Images, built or pulled once by the first of docker, podman and buildah that works, and unpacked into the cache."""

import asyncio
import contextlib
import hashlib
import json
import logging
import os
import secrets
import shutil
import subprocess
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmesh.errors import UsageError
from rollmesh.rpc.credentials import environment_without_credentials
from rollmesh.runtime.processes import running
from rollmesh.workspaces.plan import Image
from rollmesh_runner.launchers.local.workspace.cache import FolderCache

log = logging.getLogger(__name__)

_BUILDERS = ("docker", "podman", "buildah")
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# A group's rollouts, and their retries, would each wait for the same failure.
_FAILURE_KEPT_SECONDS = 60


@dataclass(frozen=True)
class UnpackedImage:
    files: Path
    env: dict[str, str]
    folder: str
    user: str
    entrypoint: list[str]


class ImageStore:
    def __init__(self, cache: FolderCache) -> None:
        self._cache = cache
        self._builder = ""
        self._keys: dict[Image, str] = {}
        self._turns: dict[Image, asyncio.Lock] = {}
        self._failures: dict[Image, tuple[float, str]] = {}

    @contextlib.asynccontextmanager
    async def using(self, image: Image) -> AsyncIterator[UnpackedImage]:
        async with contextlib.AsyncExitStack() as stack:
            async with self._turns.setdefault(image, asyncio.Lock()), self._remembering_failure(image):
                if image not in self._keys:
                    self._keys[image] = await self._key(image)
                unpacking = self._cache.using(self._keys[image], lambda folder: self._unpack(image, folder))
                folder = await stack.enter_async_context(unpacking)
            settings = json.loads((folder / "config.json").read_bytes())
            env = {"PATH": _USUAL_PATH} | dict(one.partition("=")[::2] for one in settings.get("Env") or [])
            starts = settings.get("WorkingDir") or "/", settings.get("User") or "root", settings.get("Entrypoint") or []
            yield UnpackedImage(folder / "files", env, *starts)

    @contextlib.asynccontextmanager
    async def _remembering_failure(self, image: Image) -> AsyncIterator[None]:
        until, message = self._failures.get(image, (0, ""))
        if time.monotonic() < until:
            raise UsageError(message)
        try:
            yield
        except UsageError as error:
            self._failures[image] = time.monotonic() + _FAILURE_KEPT_SECONDS, (message := f"image {image}: {error}")
            raise UsageError(message) from None

    async def _key(self, image: Image) -> str:
        """A name is looked up once for each runner, so a run follows a tag that has moved when it next starts."""
        if image.context:
            return "built-" + await asyncio.to_thread(_digest_of_folder, image.context)
        try:
            found = await self._inspect(image.name)
        except UsageError:
            builder = await self._find_builder()
            log.info("pulling %s", image)
            await _call([builder, "pull", image.name], image.build_timeout)
            found = await self._inspect(image.name)
        return "image-" + found[0].removeprefix("sha256:")[:32]

    async def _inspect(self, name: str) -> tuple[str, dict[str, Any]]:
        """An image's ID and its settings."""
        if (builder := await self._find_builder()) == "buildah":
            described = json.loads(await _call([builder, "inspect", "--type", "image", name]))
            return described["FromImageID"], described["OCIv1"].get("config") or {}
        [described] = json.loads(await _call([builder, "image", "inspect", name]))
        return described["Id"], described.get("Config") or {}

    async def _unpack(self, image: Image, folder: Path) -> None:
        builder, name = await self._find_builder(), image.name or f"localhost/rollmesh:{self._keys[image]}"
        if image.context:
            log.info("building %s", image)
            options = ["--layers"] if builder == "buildah" else []
            await _call([builder, "build", *options, "--tag", name, str(image.context)], image.build_timeout)
        image_id, settings = await self._inspect(name)
        (folder / "config.json").write_text(json.dumps(settings))
        await _export(builder, image_id, folder)
        if image.context:
            # The builder's own copy would be outside the cache's limit.
            await _untag(builder, name)
        (folder / "files").mkdir()
        owners = "--same-owner" if os.getuid() == 0 else "--no-same-owner"
        options = [
            "--numeric-owner",
            owners,
            "--preserve-permissions",
            "--anchored",
            "--exclude=dev/*",
            "--exclude=./dev/*",
        ]
        await _call(["tar", "-xf", str(folder / "image.tar"), "-C", str(folder / "files"), *options], 3600)
        (folder / "image.tar").unlink()

    async def _find_builder(self) -> str:
        reasons = []
        for builder in () if self._builder else _BUILDERS:
            try:
                await _call([builder, "info"], 30)
                self._builder = builder
                break
            except UsageError as error:
                reasons.append(str(error).splitlines()[0][:200])
        if not self._builder:
            raise UsageError(f"it takes docker, podman or buildah, and none works here ({'; '.join(reasons)})")
        return self._builder


async def _export(builder: str, image_id: str, folder: Path) -> None:
    """The image's files, with its layers merged, as image.tar."""
    archive = str(folder / "image.tar")
    if builder == "buildah":
        (context := folder / "context").mkdir()
        # A build with no step of its own would leave its container behind.
        (context / "Dockerfile").write_text(f"FROM {image_id}\nLABEL rollmesh.export={secrets.token_hex(8)}\n")
        options = ["--quiet", "--pull-never", "--output", f"type=tar,dest={archive}"]
        await _untag(builder, (await _call([builder, "build", *options, str(context)], 3600)).split()[-1])
        return
    container = (await _call([builder, "create", "--entrypoint", "none", image_id])).split()[-1]
    try:
        await _call([builder, "export", "--output", archive, container], 3600)
    finally:
        await _call([builder, "rm", "--volumes", container])


async def _untag(builder: str, name: str) -> None:
    with contextlib.suppress(UsageError):  # another process may be using it
        await _call([builder, "rmi", name])


async def _call(command: list[str], seconds: float = 120) -> str:
    if not shutil.which(command[0]):
        raise UsageError(f"{command[0]} is not installed")
    name, pipe = " ".join(command[:2]), subprocess.PIPE
    async with running(command, stdout=pipe, stderr=pipe, env=environment_without_credentials()) as process:
        assert process.stdout
        assert process.stderr
        try:
            async with asyncio.timeout(seconds):
                printed, said, status = await asyncio.gather(
                    process.stdout.read(), process.stderr.read(), process.wait()
                )
        except TimeoutError:
            raise UsageError(f"`{name}` was still running after {seconds:g} s") from None
    if status:
        raise UsageError(f"`{name}` failed: {(said or printed).decode(errors='replace').strip()[-1500:]}")
    return printed.decode(errors="replace")


def _digest_of_folder(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        digest.update(os.fsencode(f"{path.relative_to(folder)}\0{path.lstat().st_mode}\0"))
        if path.is_symlink():
            digest.update(os.fsencode(path.readlink()))
        elif path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]
