"""Every chat template that the trl package ships, each on a small tokenizer with the tokens that it spells."""

import functools
import re

import tokenizers
from transformers import PreTrainedTokenizerFast

from rollmesh.config.model import ModelConfig
from rollmesh_gateway.calls.attempts import OpenAttempt
from rollmesh_gateway.calls.types import Exchange, Reply, Request
from rollmesh_gateway.engines.base import Chunk
from rollmesh_gateway.policy.reply_builder import ReplyBuilder
from rollmesh_gateway.text.chat_format import ChatFormat
from rollmesh_gateway.text.huggingface import HuggingFaceTokenizer
from rollmesh_gateway.text.prompt_encoder import PieceCache
from tests.gateway.vocabularies import FAMILIES, template_file

# Each `_training` one is another's copy, with marks for supervised training.
TEMPLATES = sorted(file.stem for file in template_file("").parent.glob("*.jinja") if "_training" not in file.stem)

_SPECIAL = re.compile(
    r'<\|[\w"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|<\w+_of_\w+>|</s>|\u3008\|EOS\|\u3009|\[(?:/?INST|gMASK)\]|<sop>'
)
_PLAIN = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant)>")
# What a family's tokenizer has, and its template may not spell.
_UNSPELLED = {
    ("qwen3", "nemotron"): " ".join(FAMILIES["qwen3"]),
    ("glm",): " ".join(FAMILIES["glm4moe"]),
    ("gemma4", "diffusion"): " ".join(FAMILIES["gemma4"]),
    ("inkling",): "<|content_invoke_tool_text|> <|content_image|> <|content_audio_input|> <|audio_end|>",
}


def source(name):
    return template_file(name).read_text()


def named(*starts):
    return [name for name in TEMPLATES if name.startswith(starts)]


def base_tokenizer(text):
    """A token for each byte, and for each tag in the text. Like a base model's, it has no template."""
    split = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(sorted(split.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = split, tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<eos>", "<bos>", *sorted(set(_SPECIAL.findall(text)))])
    backend.add_tokens(sorted(set(_PLAIN.findall(text))))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", bos_token="<bos>")


@functools.cache
def chat_for(name):
    unspelled = "".join(tokens for starts, tokens in _UNSPELLED.items() if name.startswith(starts))
    original = base_tokenizer(source(name) + unspelled)
    original.chat_template = source(name)
    return ChatFormat(ModelConfig(name="policy"), HuggingFaceTokenizer(original))


def prompt_for(chat, messages, **fields):
    prompt = chat.prompt(Request("policy", messages, **fields), PieceCache(), 1 << 20)
    return chat.tokenizer.decode(prompt.ids.tolist())


def reply_to(chat, messages, text, **fields):
    """The choice that the text becomes, if the model writes it. A stream gets it token by token."""
    request = Request("policy", messages, **fields)
    exchange = Exchange(request, Reply.empty("", 1), OpenAttempt(""), 1.0, [0])
    builder = ReplyBuilder(exchange, exchange.reply.choices[0], chat, chat.prompt(request, PieceCache(), 1 << 20))
    ids = chat.tokenizer.encode(text) if isinstance(text, str) else text
    ids = ids[: next((place for place, token in enumerate(ids) if token in chat.stop_ids), None)]
    for part in [[token] for token in ids] if request.stream else [ids]:
        builder.add(Chunk(part, [-1.0] * len(part)))
    builder.add(Chunk([min(chat.stop_ids)], [-1.0], "stop"))
    return exchange.reply.choices[0]


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def tool(name, parameters, description=""):
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def call(name, arguments, call_id="call_1"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
