import pytest
from hypothesis import HealthCheck, settings

from tests.support import postgres
from tests.support.gpu_machine import machine  # noqa: F401

pytest.register_assert_rewrite("tests.runner.workspace.attempts", "tests.runner.workspace.contract")
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: `make test-slow` runs it, which keeps `make test` under ten minutes")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer Llama with random weights and a real tokenizer."""
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("tiny-model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    shape = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=2048,
        tie_word_embeddings=True,
        initializer_range=0.1,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(shape).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def postgres_server():
    if postgres.MISSING:
        pytest.skip(postgres.MISSING)
    with postgres.postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    """A value for `mesh.database`, so that a test runs on both. Each run folder gets a schema of its own."""
    return request.getfixturevalue("postgres_server").url if request.param == "postgresql" else None
