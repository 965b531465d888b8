"""Whatever a provider's API accepts is served, with nothing left out, under every chat template."""

import random

import pytest

from tests.gateway.text.trl_templates import TEMPLATES, call, chat_for, prompt_for, says, tool

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [tool("read", PATH, "Reads a file."), tool("stop", {"type": "object", "properties": {}})]
SCHEMAS = [
    {"type": "object"},
    {"properties": {"where": {}, "anything": True}},
    {"type": "object", "properties": {"where": {"type": ["string", "null"], "default": None, "description": None}}},
    {"type": "object", "properties": {"where": {"type": "integer", "enum": [1, 2], "default": 1}}},
    {"type": "object", "properties": {"where": {"oneOf": [{"type": "integer"}, {"type": "null"}], "default": 1}}},
    {"type": "object", "properties": {"where": {"type": "array", "items": [{"type": "string"}]}}},
    {"type": "object", "properties": {"where": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"type": "string"}}},
]
# A letter is a message: system, user, assistant, and an assistant's that has reasoning. A capital is an empty one.
# `c` is a call and its result, `t` has text beside it, `p` is two at once, and `x` has arguments that are no JSON.
SHAPES = [
    *("ssu", "su", "susu", "us", "uasu", "uas", "ucs", "uuu", "uaau", "au", "sau", "s", "a", "ua", "sc", "cu", "U"),
    *("Su", "uAu", "uC", "uR", "uru", "up", "upu", "ut", "utau", "utt", "ucu", "uac", "ux", "uo"),
]


def conversation(shape):
    """The messages, and the words in them that must reach the prompt."""
    messages, words = [], []

    def word():
        words.append(f"word{len(words):03}")
        return words[-1]

    for letter in shape:
        kind, text = letter.lower(), (word if letter.islower() else str)
        if kind in "sua":
            messages.append(says({"s": "system", "u": "user", "a": "assistant"}[kind], text()))
        elif kind == "r":
            messages.append(says("assistant", text(), reasoning_content="Hm."))
        elif kind == "o":  # a result whose call was cut from the history
            messages.append(says("tool", text(), tool_call_id="gone"))
        else:
            ids = [f"call_{len(messages)}_{number}" for number in range(2 if kind == "p" else 1)]
            calls = [call("read", f"{{{word()}" if kind == "x" else f'{{"path": "{word()}"}}', one) for one in ids]
            messages.append(says("assistant", word() if kind == "t" else None, tool_calls=calls))
            messages += [says("tool", text(), tool_call_id=one) for one in ids]
    return messages, words


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_conversation_is_served_whole_and_ends_where_the_assistant_begins(name):
    chat, rng = chat_for(name), random.Random(name)
    ends = tuple(chat.tokenizer.decode([token]) for token in chat.stop_ids)
    for shape in SHAPES + ["".join(rng.choices("suuaarctpxSUAC", k=6)) for _ in range(4)]:
        messages, words = conversation(shape)
        for tools in ([], TOOLS):
            text = prompt_for(chat, messages, tools=tools)
            assert [word for word in words if text.count(word) == 0] == [], shape
            assert not tools or "Reads a file." in text, shape
            assert not text.rstrip().endswith(ends), shape


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_tool_with_any_schema_is_offered(name):
    tools = [tool(f"tool{number}", schema) for number, schema in enumerate(SCHEMAS)]
    text = prompt_for(chat_for(name), [says("user", "Go.")], tools=tools)
    assert all(one["function"]["name"] in text for one in tools)
    assert text.count("where") >= len(SCHEMAS) - 1


def test_a_template_that_takes_one_call_a_turn_gets_each_with_its_own_result():
    calling = says("assistant", "", tool_calls=[call("read", '{"path": "a"}', "1"), call("stop", "{}", "2")])
    results = [says("tool", "stopped", tool_call_id="2"), says("tool", "text", tool_call_id="1")]
    text = prompt_for(chat_for("gptoss"), [says("user", "Go."), calling, *results], tools=TOOLS)
    assert text.endswith(
        '<|start|>assistant to=functions.read<|channel|>commentary json<|message|>{"path": "a"}<|call|>'
        '<|start|>functions.read to=assistant<|channel|>commentary<|message|>"text"<|end|>'
        "<|start|>assistant to=functions.stop<|channel|>commentary json<|message|>{}<|call|>"
        '<|start|>functions.stop to=assistant<|channel|>commentary<|message|>"stopped"<|end|><|start|>assistant'
    )


def test_a_template_that_wants_turns_to_alternate_gets_them_so():
    assert prompt_for(chat_for("gemma"), conversation("aauu")[0]) == (
        "<bos><start_of_turn>user\n<end_of_turn>\n<start_of_turn>model\nword000\n\nword001<end_of_turn>\n"
        "<start_of_turn>user\nword002\n\nword003<end_of_turn>\n<start_of_turn>model\n"
    )


@pytest.mark.parametrize("shape", ["ssu", "uasu", "uuu", "uaau", "au", "s", "ua", "uAu"])
def test_a_conversation_that_the_template_can_write_is_not_changed(shape):
    chat, (messages, _) = chat_for("qwen3"), conversation(shape)
    own = chat.tokenizer.original.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert prompt_for(chat, messages) == own
