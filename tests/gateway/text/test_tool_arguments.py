"""A call's arguments reach the agent as the model wrote them. The family's own template is the oracle."""

import importlib
import json
import random

import numpy as np
import pytest
import renderers

from rollmesh.config.model import ModelConfig
from rollmesh.tokens import shared_length
from rollmesh_gateway.text.chat_format import ChatFormat
from rollmesh_gateway.text.huggingface import HuggingFaceTokenizer
from tests.gateway.text.trl_templates import base_tokenizer, call, chat_for, named, prompt_for, reply_to, says, tool

ASK = [says("user", "Go on.")]
FAMILIES = ("qwen2_5", "qwen3", "nemotron", "glm", "laguna", "llama3_", "gemma4", "diffusion", "gptoss", "inkling")
NATIVE = [name for name in named(*FAMILIES) if name not in ("qwen2_5_vl", "llama3_1_v2")]

PIECES = [
    *(" ", "    ", "\n", "\n\n", "\t", "\r\n", "total += step", "48213", "007", "1.50", "-3", "1e5", "NaN", "true"),
    *(
        "True",
        "null",
        "None",
        "[1, 2]",
        '{"a": 1}',
        "{'a':1}",
        '"quoted"',
        "'",
        "\\",
        "\\n",
        ",",
        ":",
        "}",
        "]",
        "&lt;",
    ),
    *("é", "Жук", "日本語", "🙂", "\u2028", "<b>", "</think>", "</tool_call>", "<tool_call>", "</function>"),
]
KEYS = ["a", "name", "type", "two words", "http://x", "ключ", "1"]


def a_string(rng):
    return "".join(rng.choices(PIECES, k=rng.choice([0, 1, 1, 1, 2, 4])))


def an_integer(rng):
    return rng.choice([0, 1, -7, 48213, 10**25])


def a_number(rng):
    return rng.choice([0.5, -2.0, 1e-9, 6.02e23, 3])


def a_boolean(rng):
    return rng.random() < 0.5


def a_null(rng):
    return None


def an_array(rng, depth=2):
    return [anything(rng, depth - 1) for _ in range(rng.randrange(3))]


def an_object(rng, depth=2):
    return {key: anything(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(3))}


def anything(rng, depth=2):
    if depth and rng.random() < 0.4:
        return rng.choice([an_array, an_object])(rng, depth)
    return rng.choice([a_string, a_string, an_integer, a_number, a_boolean, a_null])(rng)


def one_of(*values):
    return lambda rng: rng.choice(values)


STRING, NULL = {"type": "string"}, {"type": "null"}
DEFINITIONS = {"Text": STRING, "Alias": {"$ref": "#/$defs/Text"}, "Point": {"type": "object"}}
# With each of these, the text of a value has only one meaning.
EXACT = [
    (STRING, [a_string]),
    ({"type": ["string"]}, [a_string]),
    ({"$ref": "#/$defs/Alias"}, [a_string]),
    ({"allOf": [{"$ref": "#/$defs/Text"}]}, [a_string]),
    ({"type": ["string", "null"]}, [one_of("48213", "true", "[1, 2]", " x\n", None)]),
    ({"anyOf": [STRING, NULL], "default": None}, [one_of("48213", "1.5", '{"a": 1}', '"quoted"', "", None)]),
    ({"type": "string", "nullable": True}, [one_of("48213", None)]),
    ({"enum": ["1", "true", 2, False]}, [one_of("1", "true", 2, False)]),
    ({"const": "10"}, [one_of("10")]),
    ({"anyOf": [{"enum": ["1"]}, {"type": "boolean"}]}, [one_of("1"), a_boolean]),
    ({"type": "integer"}, [an_integer]),
    ({"type": "number"}, [a_number]),
    ({"type": "boolean"}, [a_boolean]),
    (NULL, [a_null]),
    ({"type": "array"}, [an_array]),
    ({"type": "object"}, [an_object]),
    ({"anyOf": [{"$ref": "#/$defs/Point"}, NULL]}, [an_object, a_null]),
    ({"oneOf": [{"type": "integer"}, {"type": "array"}]}, [an_integer, an_array]),
]
# With these, a template that quotes nothing writes 5 and "5" alike.
AMBIGUOUS = [
    ({}, [anything]),
    ({"type": ["string", "null"]}, [a_string, a_null]),
    ({"anyOf": [STRING, {"type": "number"}, {"type": "array"}]}, [a_string, a_number, an_array]),
]


def drawn(rng, kinds):
    """A tool with a parameter of each kind, and arguments for it."""
    parameters = {"type": "object", "properties": {f"p{i}": kind[0] for i, kind in enumerate(kinds)}}
    arguments = {f"p{i}": rng.choice(makers)(rng) for i, (_, makers) in enumerate(kinds)}
    return [tool("edit", parameters | {"$defs": DEFINITIONS})], arguments


def as_written(chat, *arguments):
    """What the model writes for these calls, by transformers' rendering of its template."""
    reply = says("assistant", "", tool_calls=[call("edit", one) for one in arguments])
    render = chat.tokenizer.original.apply_chat_template
    prompt, whole = render(ASK, add_generation_prompt=True, tokenize=False), render([*ASK, reply], tokenize=False)
    prompt, whole = (text.partition(ASK[0]["content"])[2] for text in (prompt, whole))
    ids = chat.tokenizer.encode(whole)
    written = chat.tokenizer.decode(ids[shared_length(np.array(chat.tokenizer.encode(prompt)), np.array(ids)) :])
    closed = written.lstrip().startswith("</think>") or not prompt.rstrip().endswith("<think>")
    return written if closed else f"</think>{written}"


def arguments_read(chat, text, tools):
    whole, streamed = (reply_to(chat, ASK, text, tools=tools, stream=stream) for stream in (False, True))
    assert whole == streamed
    assert whole.content.strip() == ""
    return [json.loads(one.arguments) for one in whole.tool_calls]


def spelled(value):
    """Python takes 1, 1.0 and True for equal."""
    return json.dumps(value, sort_keys=True)


@pytest.mark.parametrize("name", NATIVE)
def test_arguments_of_every_type_parse_back_to_what_they_were(name):
    chat, rng = chat_for(name), random.Random(name)
    assert not chat.tools_as_text
    for _ in range(3):
        tools, arguments = drawn(rng, EXACT)
        text = as_written(chat, arguments)
        (read,) = arguments_read(chat, text, tools)
        assert spelled(read) == spelled(arguments)

        tools, arguments = drawn(rng, AMBIGUOUS * 3)
        text = as_written(chat, arguments)
        assert as_written(chat, *arguments_read(chat, text, tools)) == text


@pytest.mark.parametrize("name", named("phi4", "lfm2_v2", "olmo3_instruct", "mistral_large"))
def test_arguments_parse_back_under_the_fallback(name):
    chat = chat_for(name)
    tools, arguments = drawn(random.Random(name), EXACT + AMBIGUOUS)
    calling = says("assistant", "", tool_calls=[call("edit", json.dumps(arguments))])
    history = prompt_for(chat, [*ASK, calling, says("tool", "ok", tool_call_id="call_1")], tools=tools)
    text = history[history.index('<tool_call>\n{"name": "edit"') : history.rindex("</tool_call>")] + "</tool_call>"
    assert spelled(arguments_read(chat, text, tools)) == spelled([arguments])


@pytest.mark.parametrize("family", ["minimax-m2", "hy3"])
def test_arguments_parse_back_in_families_that_only_the_renderers_package_writes(family):
    module = importlib.import_module(f"renderers.{family.replace('-', '_')}")
    tokens = [text for text in vars(module).values() if isinstance(text, str) and ":opensource" in text[1:]]
    original = base_tokenizer("<think></think>")
    original.add_tokens([*tokens, "]~!b[", "]~b]", "[e~[", "<minimax:tool_call>", "</minimax:tool_call>"])
    renderer = renderers.create_renderer(original, renderers.config_from_name(family))
    chat = ChatFormat(ModelConfig(name="policy", tool_parser=family), HuggingFaceTokenizer(original))
    tools, arguments = drawn(random.Random(family), EXACT)

    whole = original.decode(
        renderer.render_ids([*ASK, says("assistant", "", tool_calls=[call("edit", arguments)] * 2)])
    )
    text = whole[whole.index("<tool_calls:opensource>" if family == "hy3" else "<minimax:tool_call>") :]
    assert spelled(arguments_read(chat, text, tools)) == spelled([arguments] * 2)


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_coder", "nemotron_3_nano", "glm4moe", "glm5", "laguna"])
def test_code_keeps_its_white_space_and_an_optional_string_stays_a_string(name):
    properties = {"old": STRING, "new": STRING, "ticket": {"anyOf": [STRING, NULL]}}
    arguments = {"old": "        total += step", "new": "last line\n", "ticket": "48213"}
    chat, tools = chat_for(name), [tool("edit", {"type": "object", "properties": properties})]
    assert arguments_read(chat, as_written(chat, arguments, {}), tools) == [arguments, {}]


def qwen_call(text):
    return f"<tool_call>\n<function=edit>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "boolean"}, "true", True),
        ({"type": "integer"}, " 5 ", 5),
        ({"type": "integer"}, "five", "five"),
        ({"type": "integer"}, "2.5", 2.5),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "object"}, '{"a":1}', {"a": 1}),
        ({"type": "object"}, "{1, 2}", "{1, 2}"),
        ({"type": ["integer", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "null", "null"),
        ({"type": ["string", "number"]}, "1.5", 1.5),
        ({"type": ["string", "number"]}, "1.50", "1.50"),
        ({"enum": ["a", "b"]}, "5", "5"),
        ({}, "hello", "hello"),
        ({"$ref": "#/properties/x"}, "5", 5),
        ({"anyOf": [{"$ref": "#/properties/x"}] * 9}, "5", 5),
        ({"type": 7, "enum": 7, "anyOf": 7, "$ref": "#/none/0"}, "5", 5),
        (STRING, "a\n</parameter>\nb", "a\n</parameter>\nb"),
    ],
)
def test_value_is_read_by_its_schema_and_then_by_the_templates_spelling(schema, text, value):
    tools = [tool("edit", {"type": "object", "properties": {"x": schema}})]
    assert spelled(arguments_read(chat_for("qwen3_coder"), qwen_call(text), tools)) == spelled([{"x": value}])


@pytest.mark.parametrize(
    "parameters",
    [
        {"additionalProperties": STRING},
        {"$ref": "#/definitions/Edit", "definitions": {"Edit": {"properties": {"x": STRING}}}},
        {"allOf": [{"properties": {"x": STRING}}]},
        {"oneOf": [{"properties": {"y": NULL}}, {"properties": {"x": STRING}}]},
    ],
)
def test_arguments_schema_is_found_wherever_the_parameters_put_it(parameters):
    assert arguments_read(chat_for("qwen3_coder"), qwen_call("5"), [tool("edit", parameters)]) == [{"x": "5"}]


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("qwen3_coder", "<tool_call>\n<function=edit>\n<parameter=x>\n1\n</function>\n</tool_call>"),
        ("qwen3_coder", "<tool_call>\nedit\n</tool_call>"),
        ("glm4moe", "<tool_call>edit\n<arg_key>x</arg_key>\n<arg_value>1\n</tool_call>"),
        ("glm4moe", "<tool_call>no_such_tool\n</tool_call>"),
        ("gemma4", "<|tool_call>call:edit{x:[1}<tool_call|>"),
    ],
)
def test_malformed_call_stays_text_with_its_tags_and_spoils_no_other(name, broken):
    chat, tools = chat_for(name), [tool("edit", {})]
    good = as_written(chat, {"x": 2}).rpartition("</think>")[2]
    alone, beside = (reply_to(chat, ASK, text, tools=tools) for text in (broken, broken + good))
    assert (alone.content, alone.tool_calls) == (broken, [])
    assert (beside.content, [one.arguments for one in beside.tool_calls]) == (broken, ['{"x": 2}'])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Now.<|tool_call>call:edit{x:2}<tool_call|>"),
        ("gemma4", "<|channel>thought\nHm.\n<|tool_call>call:edit{x:2}<tool_call|>Now."),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Now.<|end|>"
            '<|start|>assistant<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{"x":2}<|call|>',
        ),
    ],
)
def test_reasoning_and_text_beside_a_call_are_told_apart(name, text, stream):
    choice = reply_to(chat_for(name), ASK, text, tools=[tool("edit", {})], stream=stream)
    assert (choice.reasoning, choice.content, choice.tool_calls[0].arguments) == ("Hm.", "Now.", '{"x": 2}')
