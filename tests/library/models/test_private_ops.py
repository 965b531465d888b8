import pytest

from rollmesh.models import private_ops
from rollmesh_gateway.engines.torch import TorchEngine
from rollmesh_learner.backends.torch import TorchBackend
from tests.gateway.engines.engine_contract import PROMPT, assert_sampled_from, complete
from tests.learner.backends.backend_contract import (
    GENTLE,
    assert_same_weights,
    example_batch,
    exported,
    plain_training,
)
from tests.support.tiny_models import config_for, make_model, plain_model

ON_A_CPU = {"cpu_attention", "cpu_attention_backward", "pack_linear_weight", "onednn_linear"}


@pytest.fixture
def called(monkeypatch):
    names = set()

    def watched(name, operator):
        return lambda *arguments, **options: names.add(name) or operator(*arguments, **options)

    monkeypatch.setattr(private_ops, "_enabled", True)
    for name in ON_A_CPU:
        monkeypatch.setattr(private_ops, name, watched(name, getattr(private_ops, name)))
    return names


@pytest.mark.parametrize("fast", [True, False])
async def test_sampling_and_learning_are_exact_with_and_without_them(tmp_path, called, fast):
    folder = make_model(tmp_path / "model")
    config = config_for(folder, model_options={"fast_kernels": fast}, learner=GENTLE)
    engine = TorchEngine(config)
    await engine.start()
    try:
        assert_sampled_from(plain_model(folder), PROMPT, await complete(engine, PROMPT))
    finally:
        await engine.close()

    backend, batch = TorchBackend(config), example_batch(plain_model(folder))
    backend.train(batch)
    assert_same_weights(exported(backend, tmp_path), plain_training(folder, batch, config.algorithm)[0])
    assert called == (ON_A_CPU if fast else set())
