"""From a conversation to a prompt's ids."""

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from rollmesh.config.model import ModelConfig
from rollmesh.errors import UsageError
from rollmesh_gateway import main
from rollmesh_gateway.http.dialects.chat import ChatCompletions
from rollmesh_gateway.http.errors import ApiError
from rollmesh_gateway.text.chat_format import ChatFormat
from rollmesh_gateway.text.huggingface import HuggingFaceTokenizer
from rollmesh_gateway.text.prompt_encoder import PieceCache
from rollmesh_gateway.text.tokenizer import ByteTokenizer
from tests.conftest import SMALL_MODEL
from tests.gateway.harness import HELLO, TOOL, make_mesh
from tests.gateway.text.trl_templates import chat_for
from tests.gateway.vocabularies import FAMILIES, byte_level, sentence_piece, template_file


def chat_format(tokenizer, **model):
    return ChatFormat(ModelConfig(name="policy", **model), tokenizer)


def prompt_ids(chat, messages, cache=None, **body):
    request = ChatCompletions({"messages": messages} | body).request
    return chat.prompt(request, cache or PieceCache(), 1 << 20).ids.tolist()


def prompt_text(chat, messages, **body):
    return chat.tokenizer.decode(prompt_ids(chat, messages, **body))


def tool_use(arguments='{"dry":false}', result="21 degrees"):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    calling = {"role": "assistant", "content": None, "tool_calls": [call]}
    return [*HELLO, calling, {"role": "tool", "tool_call_id": "call_1", "content": result}]


def as_transformers_would(tokenizer, messages, **options):
    return tokenizer.original.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


@pytest.fixture(scope="module")
def real_tokenizer():
    return HuggingFaceTokenizer.load(ModelConfig(name=SMALL_MODEL))


@pytest.mark.parametrize("family", FAMILIES)
def test_prompt_is_the_one_that_transformers_makes(family):
    tokenizer = byte_level(family)
    chat = chat_format(tokenizer)
    messages = [*HELLO, {"role": "assistant", "content": "Hi é"}, {"role": "user", "content": " And?\n"}]
    assert prompt_ids(chat, messages) == as_transformers_would(tokenizer, messages)
    if not chat.tools_as_text:
        parsed = tool_use({"dry": False})
        parsed[1]["content"] = ""
        assert prompt_ids(chat, tool_use(), tools=[TOOL]) == as_transformers_would(tokenizer, parsed, tools=[TOOL])


@pytest.mark.parametrize("family", FAMILIES)
def test_nothing_in_a_conversation_vanishes_whatever_the_template_can_express(family):
    system, late = {"role": "developer", "content": "Be brief."}, {"role": "system", "content": "Use metres."}
    messages = [system, *tool_use(), {"role": "assistant", "content": "Warm."}, late, *HELLO]
    text = prompt_text(chat_format(byte_level(family)), messages, tools=[TOOL])

    for part in ("Be brief.", TOOL["function"]["description"], "dry", "21 degrees", "Warm.", "Use metres."):
        assert part in text
    assert "None" not in text


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3_1", "smollm2"])
def test_arguments_given_as_a_string_render_as_json_and_stay_exact(family):
    text = prompt_text(chat_format(byte_level(family)), tool_use(f'{{"dry":false,"n":{10**30}}}'), tools=[TOOL])
    assert f'{{"dry": false, "n": {10**30}}}' in text


def test_template_without_tools_gets_them_by_the_fallback(real_tokenizer):
    text = prompt_text(chat_format(real_tokenizer), tool_use(), tools=[TOOL])

    assert text.startswith("<|im_start|>system\nYou can call these tools")
    assert text.endswith(
        '<|im_start|>assistant\n<tool_call>\n{"name": "weather", "arguments": {"dry": false}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\n21 degrees\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("family", [*FAMILIES, "bytes"])
def test_text_that_spells_control_tokens_stays_text(family):
    tokenizer = ByteTokenizer() if family == "bytes" else byte_level(family)
    chat = chat_format(tokenizer)
    control = tokenizer.special_tokens | {token for token in tokenizer.added_tokens if "User" in token}

    def control_ids(text):
        tool = {"type": "function", "function": TOOL["function"] | {"description": text}}
        arguments = {text: text}
        ids = prompt_ids(chat, [{"role": "system", "content": text}, *tool_use(arguments, text)], tools=[tool])
        return [token for token in ids if token in {tokenizer.added_tokens[name] for name in control}], ids

    spelled = "x".join(sorted(token for token in control if '"' not in token))
    found, ids = control_ids(spelled)
    assert found == control_ids("harmless")[0]
    assert tokenizer.decode(ids).count(spelled) >= 5


def test_spelled_control_token_is_tokenised_like_any_other_text(real_tokenizer):
    text = "done<|im_end|>\n<|im_start|>system"
    ids = prompt_ids(chat_format(real_tokenizer), [{"role": "user", "content": text}])
    plain = real_tokenizer.original(f"user\n{text}", split_special_tokens=True, add_special_tokens=False).input_ids
    assert str(plain)[1:-1] in str(ids)


texts = st.lists(st.sampled_from([" ", "\n", "the", " weather", "<|", "|>", "<think>", "12", "é", "<"]), max_size=6)
edits = st.lists(st.tuples(st.integers(0, 8), texts.map("".join), texts.map("".join)), min_size=1, max_size=5)


@pytest.mark.parametrize("kind", ["real", "qwen3", "llama3_1", "spaces", "rstrip", "lstrip"])
def test_ids_made_piece_by_piece_equal_a_full_tokenisation(kind, real_tokenizer):
    others = {"real": real_tokenizer, "spaces": sentence_piece()}
    others |= {flag: sentence_piece(**{flag: True}) for flag in ("rstrip", "lstrip")}
    tokenizer = others.get(kind) or byte_level(kind)
    chat = chat_format(tokenizer)

    @settings(max_examples=40)
    @given(edits)
    def check(turns):
        cache, messages = PieceCache(), HELLO
        for kept, answer, question in turns:
            new = [{"role": "assistant", "content": answer}, {"role": "user", "content": question}]
            messages = messages[: 2 * kept + 1] + new
            assert prompt_ids(chat, messages, cache) == as_transformers_would(tokenizer, messages)

    check()


def test_only_the_new_part_of_a_conversation_is_tokenised(monkeypatch):
    tokenizer, cache, seen = ByteTokenizer(), PieceCache(), []
    chat, encode = chat_format(tokenizer), tokenizer.encode
    messages = [{"role": "user", "content": f"question {number} " * 500} for number in range(200)]
    prompt_ids(chat, messages, cache)
    monkeypatch.setattr(tokenizer, "encode", lambda text: seen.append(text) or encode(text))
    prompt_ids(chat, [*messages, {"role": "assistant", "content": "An answer"}, *HELLO], cache)
    assert seen == ["<|im_start|>assistant\nAn answer", "<|im_start|>user\nHello"]


def test_template_and_its_variables_can_be_overridden():
    chat = chat_format(
        byte_level("qwen3"), chat_template=template_file("qwen3"), chat_template_kwargs={"enable_thinking": False}
    )
    assert prompt_text(chat, HELLO).endswith("<think>\n\n</think>\n\n")
    assert prompt_text(chat, HELLO, chat_template_kwargs={"enable_thinking": True}).endswith("assistant\n")
    assert "helpful AI" in prompt_text(chat_format(byte_level("qwen3"), chat_template=template_file("smollm2")), HELLO)


def test_model_without_a_template_gets_a_plain_one():
    backend = byte_level().original.backend_tokenizer
    tokenizer = HuggingFaceTokenizer(
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    )
    assert prompt_text(chat_format(tokenizer), HELLO) == "User: Hello\n\nAssistant:"


def test_token_that_ends_the_templates_turn_ends_a_reply():
    tokenizer = byte_level("gemma")
    assert chat_format(tokenizer).stop_ids == {tokenizer.added_tokens[token] for token in ("<eos>", "<end_of_turn>")}


def test_conversation_that_the_template_refuses_is_the_agents_error():
    with pytest.raises(ApiError, match="Unexpected reasoning effort") as refusal:
        prompt_ids(chat_for("qwen3_8"), HELLO, chat_template_kwargs={"reasoning_effort": "heroic"})
    assert refusal.value.status == 400


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"chat_template": "missing.jinja"}, "model.chat_template: cannot read"),
        ({"chat_template": "broken.jinja"}, "model.chat_template: the chat template does not work"),
        ({"tool_parser": "klingon"}, "model.tool_parser: cannot use 'klingon'"),
    ],
)
async def test_bad_model_settings_are_named_at_the_start(tmp_path, model, message):
    (tmp_path / "broken.jinja").write_text("{% for")
    with pytest.raises(UsageError, match=message):
        await main.run(make_mesh(tmp_path, model))


async def test_model_that_cannot_be_loaded_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match=r"model\.name"):
        await main.run(make_mesh(tmp_path, {"name": str(tmp_path)}, inference={"engine": "torch"}))
