"""Prints what an interpreter has, as JSON. It runs where Rollmesh may not be installed, and imports little."""

import ctypes
import json
import runpy
import sys
import sysconfig
from importlib import metadata, util
from pathlib import Path


def torch_cuda() -> str | None:
    spec = util.find_spec("torch")
    file = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    return runpy.run_path(str(file)).get("cuda") if file and file.is_file() else None


def driver_cuda() -> int | None:
    """The library that torch would load is newer than the driver where NVIDIA's compatibility package is installed."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000


if __name__ == "__main__":
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in sys.argv[1:]}
    description = {
        "versions": {name: package.version for name, package in found.items() if package},
        "torch_cuda": torch_cuda(),
        "driver_cuda": driver_cuda(),
        "headers": sysconfig.get_path("include", "posix_prefix"),
    }
    print(json.dumps(description))
