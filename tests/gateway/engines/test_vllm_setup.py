"""Everything on the way to vLLM and verl that needs neither: the GPUs' division and the servers' commands."""

import pytest
from pydantic import ValidationError

from rollmesh.config import Config
from rollmesh.errors import UsageError
from rollmesh.gpus.assignment import verl_gpus, vllm_gpus
from rollmesh_gateway.engines.vllm.launch import Launch
from tests.support.gpu_machine import project


def test_verl_takes_the_visible_gpus_that_vllm_leaves(machine, monkeypatch):
    machine(8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1,-1,0")
    config = project({"tensor_parallel": 2}, {"workers": 2})
    assert (vllm_gpus(config), verl_gpus(config)) == (["7", "5"], ["3", "1"])
    with pytest.raises(UsageError, match=r"learner\.verl: too few GPUs"):
        verl_gpus(project({"tensor_parallel": 2}, {"workers": 3}))


def test_colocated_verl_takes_vllms_gpus_whose_servers_can_sleep(machine, tmp_path):
    machine(4)
    config = project({"replicas": 2, "gpus": [3, 1], "colocate": True}, {"workers": 3})
    assert (vllm_gpus(config), verl_gpus(config)) == (["3", "1"], ["3", "1", "0"])
    assert "--enable-sleep-mode" in Launch(config, ["3"], tmp_path / "socket", tmp_path / "log", "key").command()
    with pytest.raises(ValidationError, match=r"colocate needs train\.max_staleness: 0"):
        Config.model_validate({**config.model_dump(), "train": {"max_staleness": 1}})


@pytest.mark.parametrize(
    ("vllm", "verl", "message"),
    [
        ({"servers": ["gpu-1:8000"]}, None, "is not a URL"),
        ({"servers": ["http://gpu-1/v1", "http://gpu-1/"]}, None, "listed twice"),
        ({"replicas": 2, "gpus": [0]}, None, "`gpus` lists 1"),
        (None, {"nodes": 2}, "needs the `address`"),
        (None, {"workers": 2, "gpus": [1, 1]}, "a different GPU for each"),
        (None, {"address": "auto", "gpus": [0]}, "for a local Ray"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(vllm, verl, message):
    with pytest.raises(ValidationError, match=message):
        project(vllm, verl)


def test_server_on_gpus_gets_its_share_in_bfloat16_and_never_the_runs_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLMESH_SECRET", "secret")
    config = project({"tensor_parallel": 2, "gpu_memory_utilization": 0.4, "args": ["--max-num-seqs=9"]})
    launch = Launch(config, ["2", "3"], tmp_path / "socket", tmp_path / "log", "key")
    assert {"--dtype=bfloat16", "--gpu-memory-utilization=0.4", "--tensor-parallel-size=2"} < set(launch.command())
    assert launch.command()[-1] == "--max-num-seqs=9"
    assert launch.environment()["CUDA_VISIBLE_DEVICES"] == "2,3"
    assert launch.environment()["VLLM_USE_V2_MODEL_RUNNER"] == "0"
    assert "secret" not in launch.environment().values()
