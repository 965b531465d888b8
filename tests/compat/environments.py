"""Each SDK gets an environment of its own, since their pins conflict. One is built again when its pins change."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.paths import ROOT

CACHE = ROOT / ".cache/compat"


def python_environment(requirements: Path) -> Path:
    """The interpreter of an environment that has these requirements, and no Rollmesh."""
    folder = _folder_for(requirements)
    if not (folder / "ready").exists():
        uv = [sys.executable, "-m", "uv", "--quiet"]
        _run(*uv, "venv", "--clear", "--python", sys.executable, folder)
        _run(*uv, "pip", "install", "--compile-bytecode", "--python", folder, "--requirements", requirements)
        (folder / "ready").touch()
    return folder / "bin/python"


def node_modules(package: Path, run_scripts: bool = False) -> Path:
    folder = _folder_for(package)
    if not (folder / "ready").exists():
        shutil.copy(package, folder)
        scripts = [] if run_scripts else ["--ignore-scripts"]
        _run("npm", "install", "--prefix", folder, *scripts, "--no-package-lock", "--no-audit", "--no-fund")
        (folder / "ready").touch()
    return folder / "node_modules"


def _folder_for(pins: Path) -> Path:
    digest = hashlib.sha256(pins.read_bytes() + sys.version.encode()).hexdigest()
    folder = CACHE / f"{pins.parent.name}-{digest[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
