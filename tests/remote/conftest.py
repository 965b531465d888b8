import subprocess
import sys

import pytest

from tests.support.paths import ROOT


@pytest.fixture(scope="session")
def base_install(tmp_path_factory):
    """The `rollmesh` command of an environment that has a wheel built from this checkout, with no extras."""
    folder, wheels = ROOT / ".cache" / "base-install", tmp_path_factory.mktemp("wheels")
    pip = [folder / "bin" / "python", "-m", "pip", "--quiet"]
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", wheels, ROOT], check=True)
    (wheel,) = wheels.iterdir()
    # The version stays the same when the code changes, so pip would keep the old files.
    subprocess.run([*pip, "uninstall", "--yes", "rollmesh"], check=True)
    subprocess.run([*pip, "install", "--constraint", ROOT / "constraints.txt", wheel], check=True)
    return folder / "bin" / "rollmesh"
