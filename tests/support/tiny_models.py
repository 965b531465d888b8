"""Models with random weights that run in milliseconds, and plain transformers as the oracle for their logprobs."""

import shutil

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 300
_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
TREE_ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "gpt2": {},  # learned positions, transposed linear layers, and dropout
    "granite": {"logits_scaling": 4.0},
    "mixtral": {"num_local_experts": 4},  # its files name the experts differently from its modules
    "qwen3_moe": {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": {"sliding_window": 6},
    "gemma3_text": {"head_dim": 16, "query_pre_attn_scalar": 16, **_WINDOWS},
    "gemma4_text": {  # larger heads on its full layers, layers that read earlier ones' keys, and capped logits
        "head_dim": 16,
        "global_head_dim": 32,
        "final_logit_softcapping": 3.0,
        "sliding_window": 6,
        "num_hidden_layers": 4,
        "layer_types": 2 * _WINDOWS["layer_types"],
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, **_WINDOWS},  # sinks
    "qwen3_5_text": {
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
ROW_ARCHITECTURES = {
    "gemma2": {"head_dim": 8, "sliding_window": 6, "final_logit_softcapping": 3.0},  # capped scores
    "bloom": {},
}
ARCHITECTURES = TREE_ARCHITECTURES | ROW_ARCHITECTURES


def tiny_config(architecture, **shape):
    return transformers.AutoConfig.for_model(architecture, **(_SHAPE | ARCHITECTURES.get(architecture, {}) | shape))


def random_model(config, dtype=torch.float32):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):  # As it is made, linear attention forgets all but the last token.
            parameter.data.fill_(-5.0)
    return model


def make_model(folder, architecture="llama", **shape):
    torch.manual_seed(0)
    random_model(tiny_config(architecture, **shape)).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder):
    """One that knows only bytes."""
    words = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)


def changed_copy(source, folder):
    """Save the model of `source` with every parameter moved."""
    shutil.copytree(source, folder)
    model = plain_model(source)
    torch.manual_seed(1)
    for parameter in model.parameters():
        parameter.data = parameter.data + 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def config_for(model, **sections):
    from rollmesh.config import Config  # `make test-cuda` uses the rest of this file, and has no Pydantic

    model_section = {"name": str(model), **sections.pop("model_options", {})}
    return Config.model_validate({"model": model_section, "agent": {"entry": "agent:run"}, "data": {}, **sections})


def plain_model(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


def plain_distributions(model, prompt, completion, temperature=1.0):
    """The logprobs of the whole vocabulary at each place of the completion."""
    ids = torch.tensor([[*map(int, prompt), *map(int, completion)]])
    logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1)


def plain_logprobs(model, prompt, completion, temperature=1.0):
    chosen = torch.tensor([*map(int, completion)])[:, None]
    return plain_distributions(model, prompt, completion, temperature).gather(1, chosen)[:, 0]


def plain_fingerprint(folder, dtype=torch.float32):
    integer = {torch.float32: torch.int32, torch.bfloat16: torch.int16}[dtype]
    unique = {tensor.data_ptr(): tensor for tensor in plain_model(folder, dtype).state_dict().values()}
    return sum(int(tensor.to(dtype).view(integer).long().sum()) for tensor in unique.values()) % 2**64
