import shutil
import subprocess
from pathlib import Path

import pytest

from rollmesh.executor.borrowed import shared_libraries
from tests.runner.workspace.attempts import write_files

PROGRAMS = "bash sh echo cat ls grep xargs rm mv cp ln mkdir chmod sleep touch setsid id env printf head true"
BASE = "localhost/rollmesh-test-base"


@pytest.fixture(scope="session")
def image_store(tmp_path_factory):
    """A store of buildah's with one image: a few of this machine's programs, and no Python."""
    if not shutil.which("buildah"):
        pytest.skip("buildah is not installed")
    folder = tmp_path_factory.mktemp("images")
    for name in PROGRAMS.split():
        program = shutil.which(name)
        for source, target in {program: f"/bin/{name}", **{one: one for one in shared_libraries(program)}}.items():
            (copy := Path(f"{folder}/base/root{target}")).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)
    [libc] = (folder / "base").rglob("libc.so.6")
    for name in ("librt.so.1", "libpthread.so.0", "libdl.so.2", "libm.so.6"):  # the rest of what any glibc image has
        shutil.copy("/" / libc.relative_to(folder / "base/root").with_name(name), libc.parent)
    files = {
        "storage.conf": f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/store"\nrunroot = "{folder}/run"\n',
        "base/root/etc/passwd": "root:x:0:0::/root:/bin/bash\nworker:x:1500:1500::/home/worker:/bin/sh\n",
        "base/root/app/README": "from the image\n",
        "base/Dockerfile": "FROM scratch\nCOPY root /\nENV FROM_IMAGE=yes\nWORKDIR /app\n",
    }
    write_files(folder, files)
    build = [
        "env",
        f"CONTAINERS_STORAGE_CONF={folder}/storage.conf",
        "buildah",
        "build",
        "--tag",
        BASE,
        folder / "base",
    ]
    if (done := subprocess.run(build, capture_output=True, text=True)).returncode:
        pytest.skip(f"buildah cannot build here: {done.stderr[-300:]}")
    return folder


@pytest.fixture
def base_image(image_store, monkeypatch):
    """Its name, with buildah as the only builder, so that no daemon of this machine's is asked."""
    monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(image_store / "storage.conf"))
    monkeypatch.setattr("rollmesh_runner.launchers.local.workspace.images._BUILDERS", ("buildah",))
    return BASE
