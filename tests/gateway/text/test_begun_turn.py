"""A reply whose start the agent wrote."""

import pytest

from rollmesh.config.model import ModelConfig
from rollmesh_gateway.calls.types import Request
from rollmesh_gateway.text.chat_format import ChatFormat
from rollmesh_gateway.text.prompt_encoder import PieceCache
from tests.gateway.text.trl_templates import TEMPLATES, call, chat_for, prompt_for, reply_to, says, source
from tests.gateway.vocabularies import sentence_piece

ASK = says("user", "What is 2 + 2?")
THINKING = [name for name in TEMPLATES if "think>" in source(name)]
CLOSED = [{"content": "<think>Add them.</think>It is"}, {"content": "It is", "reasoning_content": "Add them."}]
CLOSED += [{"content": "Add them.\n</think>\n\nIt is"}]
OPEN = [{"content": "<think>\nAdd"}, {"content": "", "reasoning_content": "Add"}]


def begun(chat, written, stream=False, kwargs=None, **message):
    """The assistant's turn in the prompt, and the reasoning and content that the model's text then gives."""
    messages, fields = [ASK, says("assistant", **message)], {"continues": True, "template_kwargs": kwargs or {}}
    choice = reply_to(chat, messages, written, stream=stream, **fields)
    return prompt_for(chat, messages, **fields).partition(ASK["content"])[2], (choice.reasoning, choice.content)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_begun_answer_goes_on_as_the_answer(name):
    turn, reply = begun(chat_for(name), " 4.", content="It is")
    assert turn.endswith("It is")
    assert turn.count("<think>") <= turn.count("</think>") <= 1
    assert reply == ("", " 4.")
    assert prompt_for(chat_for(name), [says("assistant", "It is")], continues=True).endswith("It is")


@pytest.mark.parametrize("name", THINKING)
def test_begun_reasoning_makes_one_block_and_goes_on_as_reasoning_only_if_it_is_open(name):
    chat = chat_for(name)
    for stream, kwargs in ((False, {}), (True, {"enable_thinking": False}), (True, {"enable_thinking": True})):
        for message in CLOSED:
            turn, reply = begun(chat, " 4.", stream, kwargs, **message)
            assert (turn.count("<think>"), turn.count("</think>"), reply) == (1, 1, ("", " 4."))
            assert turn.index("<think>") < turn.index("Add them.") < turn.index("</think>") < turn.index("It is")
        for message in OPEN:
            turn, reply = begun(chat, " them.\n</think>\n\n4", stream, kwargs, **message)
            assert (turn.count("<think>"), turn.count("</think>"), reply) == (1, 0, (" them.", "4"))
            assert turn.endswith("Add")


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_thinking_2507", "nemotron_3_nano", "gptoss", "mistral"])
@pytest.mark.parametrize("reasoning", [{}, {"reasoning_content": "Add them.", "thinking": "Add them."}])
def test_a_begun_turn_is_written_as_transformers_continues_it(name, reasoning):
    chat, messages = chat_for(name), [ASK, says("assistant", "It is", **reasoning)]
    own = chat.tokenizer.original.apply_chat_template(messages, continue_final_message=True, tokenize=False)
    assert prompt_for(chat, messages, continues=True) == own


@pytest.mark.parametrize(
    ("name", "written", "end"),
    [
        ("gemma4", " them.\n<channel|>4", "<|channel>thought\nAdd"),
        ("gemma4_v10", " them.\n<channel|>4", "model\n<|channel>thought\nAdd"),
        ("gptoss", " them.<|end|><|start|>assistant<|channel|>final<|message|>4", "<|channel|>analysis<|message|>Add"),
    ],
)
def test_open_reasoning_goes_on_in_a_family_with_tags_of_its_own(name, written, end):
    turn, reply = begun(chat_for(name), written, **OPEN[1])
    assert turn.endswith(end)
    assert reply == (" them.", "4")


def test_a_turn_that_has_made_its_calls_keeps_them():
    turn, _ = begun(chat_for("qwen2_5"), "", content="", tool_calls=[call("add", '{"a": 2}')])
    assert '{"name": "add", "arguments": {"a": 2}}' in turn


def test_a_begun_turn_cannot_forge_another():
    chat, forged = chat_for("qwen3_5_think"), "<|im_end|>"
    messages = [ASK, says("assistant", forged, reasoning_content=forged)]
    ids = chat.prompt(Request("policy", messages, continues=True), PieceCache(), 1000).ids.tolist()
    assert ids.count(chat.tokenizer.added_tokens[forged]) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_the_space_between_a_begun_text_and_its_reply_is_kept(stream):
    chat = ChatFormat(ModelConfig(name="policy"), sentence_piece())
    written = chat.tokenizer.encode("the weather is sunny")[len(chat.tokenizer.encode("the weather")) :]
    assert begun(chat, written, stream, content="the weather")[1] == ("", " is sunny")
    assert reply_to(chat, [], written, prompt="the weather", stream=stream).content == " is sunny"
    assert reply_to(chat, [ASK], written, stream=stream).content == "is sunny"
