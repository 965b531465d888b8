"""A machine that seems to have GPUs and packages, as nvidia-smi and Python's metadata tell of them."""

import os

import pytest

from rollmesh.config import Config

A100_MEBIBYTES = 81920
_NVIDIA_SMI = """#!/bin/sh
case "$1" in
--query-gpu=uuid) cut -d, -f1 "$0.csv" ;;
--query-gpu=uuid,name,driver_version,memory.total,memory.free) cat "$0.csv" ;;
*) exit 2 ;;
esac
"""


def project(vllm=None, verl=None):
    sections = {"model": {"name": "/no/model"}, "agent": {"entry": "agent:run"}, "data": {}}
    sections |= {} if vllm is None else {"inference": {"engine": "vllm", "vllm": vllm}}
    sections |= {} if verl is None else {"learner": {"backend": "verl", "verl": verl}}
    return Config.model_validate(sections)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes this machine seem to have so many GPUs, and these packages. `used` is by GPU, in mebibytes."""

    def machine(gpus, driver="580.95.05", cuda="13.0", total=A100_MEBIBYTES, used=(), **packages):
        free = [total - dict(used).get(gpu, 0) if isinstance(total, int) else total for gpu in range(gpus)]
        rows = (f"GPU-{gpu}f, NVIDIA A100-SXM4-80GB, {driver}, {total}, {free[gpu]}\n" for gpu in range(gpus))
        (tmp_path / "nvidia-smi.csv").write_text("".join(rows))
        (tmp_path / "torch" / "version.py").write_text(f"cuda = {cuda!r}")
        for name, version in packages.items():
            (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")

    (tmp_path / "nvidia-smi").write_text(_NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").touch()
    (tmp_path / "libcuda.so.1").touch()  # hides a real one
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CC", "true")
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "ROLLMESH_VLLM_KEY"):
        monkeypatch.delenv(name, raising=False)
    return machine
