"""The configs of the models that the recipes name, so that their budgets can be tested with no download."""

import transformers

_QWEN3 = {"model_type": "qwen3", "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
_SHAPES = {
    "Qwen/Qwen2.5-1.5B-Instruct": {
        "model_type": "qwen2",
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "tie_word_embeddings": True,
        "max_position_embeddings": 32768,
    },
    "Qwen/Qwen3-4B-Instruct-2507": {
        **_QWEN3,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "tie_word_embeddings": True,
        "max_position_embeddings": 262144,
    },
    "Qwen/Qwen3-8B": {**_QWEN3, "hidden_size": 4096, "intermediate_size": 12288, "max_position_embeddings": 40960},
}
SMALL, MEDIUM, LARGE = _SHAPES


def real_config(name):
    return transformers.AutoConfig.for_model(**_SHAPES[name], vocab_size=151936)
