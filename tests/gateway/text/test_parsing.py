"""From sampled ids to reasoning, content and tool calls."""

import functools
import json

import llguidance
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollmesh.config.model import ModelConfig
from rollmesh_gateway.calls.attempts import OpenAttempt
from rollmesh_gateway.calls.types import Exchange, Reply
from rollmesh_gateway.engines.base import Chunk
from rollmesh_gateway.http.dialects.chat import ChatCompletions
from rollmesh_gateway.policy.reply_builder import ReplyBuilder
from rollmesh_gateway.text.chat_format import ChatFormat
from rollmesh_gateway.text.grammar import schema_for
from rollmesh_gateway.text.prompt_encoder import PieceCache
from tests.gateway.harness import CALL_TEXT, HELLO, TOOL, ScriptedEngine, running_gateway
from tests.gateway.vocabularies import byte_level, sentence_piece

NATIVE = ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_coder", "qwen3_5_think", "nemotron_3_nano", "glm4moe"]
NATIVE += ["llama3_1", "gemma4"]


@functools.cache
def chat_format(family, **model):
    tokenizer = sentence_piece() if family == "phi3" else byte_level(family)
    return ChatFormat(ModelConfig(name="policy", **model), tokenizer)


def read(chat, reply, **body):
    """The choice that a reply, given as text or as ids, becomes."""
    request = ChatCompletions({"messages": HELLO} | body).request
    exchange = Exchange(request, Reply.empty("", 1), OpenAttempt(""), 1.0, [0])
    builder = ReplyBuilder(exchange, exchange.reply.choices[0], chat, chat.prompt(request, PieceCache(), 10_000))
    for token in chat.tokenizer.encode(reply) if isinstance(reply, str) else reply:
        builder.add(Chunk([token], [-1.0]))
    builder.add(Chunk([min(chat.stop_ids)], [-1.0], "stop"))
    return exchange.reply.choices[0]


def calls(choice):
    return [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("family", NATIVE)
def test_call_as_the_familys_own_template_writes_it_is_read_back(family, stream):
    chat, arguments = chat_format(family), {"city": "Oslo", "days": 3}
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    reply = {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": [call]}
    render = functools.partial(chat.tokenizer.original.apply_chat_template, tools=[TOOL], tokenize=False)
    prompt, whole = render(HELLO, add_generation_prompt=True), render([*HELLO, reply])
    shared = next((i for i, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt))
    ids = chat.tokenizer.encode(whole[shared:])
    ids = ids[: next((i for i, token in enumerate(ids) if token in chat.stop_ids), None)]

    choice = read(chat, ids, tools=[TOOL], stream=stream)

    assert not chat.tools_as_text
    assert (calls(choice), choice.content, choice.finish_reason) == ([("weather", arguments)], "", "tool_calls")
    assert choice.reasoning == ("Look it up." if "Look it up." in whole else "")


@pytest.mark.parametrize("family", ["qwen3_thinking_2507", "qwen3_5_think"])
async def test_reasoning_that_the_prompt_opened_is_split_off_and_has_one_pair_of_tags_next_turn(tmp_path, family):
    engine = ScriptedEngine("r\n</think>\n\n4", tokenizer=byte_level(family))
    async with running_gateway(tmp_path, engine) as client:
        reply = (await client.chat()).message
        await client.chat([*HELLO, reply, {"role": "tool", "content": "ok"}])

    assert reply == {"role": "assistant", "reasoning_content": "r", "content": "4"}
    assert "assistant\n<think>\nr\n</think>\n\n4<|im_end|>" in engine.last_prompt
    assert engine.last_prompt.count("</think>") == 1


async def test_reasoning_that_the_template_drops_is_in_its_own_record_alone(tmp_path):
    tokenizer = byte_level("qwen3")
    engine = ScriptedEngine("<think>\nponder\n</think>\n\n4", "5", tokenizer=tokenizer)
    async with running_gateway(tmp_path, engine) as client:
        await client.chat([*HELLO, (await client.chat()).message, *HELLO])
        first, second = await client.records()

    assert "ponder" in tokenizer.decode(list(first.completion_ids))
    assert "ponder" not in tokenizer.decode([*second.prompt_ids, *second.completion_ids])
    assert "assistant\n4<|im_end|>" in tokenizer.decode(list(second.prompt_ids))


def test_think_tags_stay_in_the_content_of_a_model_that_has_no_reasoning_channel():
    text = "<think>hm</think> <answer>4</answer>"
    assert read(chat_format("qwen2_5"), text).content == text
    assert read(chat_format("qwen3", reasoning_parser="none"), text).content == text
    assert read(chat_format("qwen2_5", reasoning_parser="think"), text).reasoning == "hm"


@pytest.mark.parametrize(
    "broken",
    [
        '<tool_call>{"name": "weather", "arguments": {"city": }</tool_call>',
        '<tool_call>{"arguments": {}}</tool_call>',
        '<tool_call>{"name": 7}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"x": NaN}}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"x": 1e999}}</tool_call>',
        '<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"x": ' + "[" * 2000 + "]" * 2000 + "}}</tool_call>",
        "<tool_call>",
    ],
    ids=range(9),
)
def test_malformed_call_stays_text_and_spoils_no_other(broken):
    alone = read(chat_format("qwen2_5"), f"So {broken}", tools=[TOOL])
    beside = read(chat_format("qwen2_5"), f"{broken}\n{CALL_TEXT}", tools=[TOOL])

    assert (alone.content, alone.tool_calls, alone.finish_reason) == (f"So {broken}", [], "stop")
    assert (beside.content, calls(beside)) == (broken, [("weather", {"city": "Oslo"})])


def test_argument_may_hold_the_closing_tag():
    text = '<tool_call>{"name": "weather", "arguments": {"city": "</tool_call>"}}</tool_call>'
    assert calls(read(chat_format("smollm2"), text, tools=[TOOL])) == [("weather", {"city": "</tool_call>"})]


def test_calls_are_read_only_as_far_as_the_request_allows():
    chat, twice = chat_format("qwen2_5"), f"{CALL_TEXT}\n{CALL_TEXT}"
    assert len({call.id for call in read(chat, twice, tools=[TOOL]).tool_calls}) == 2
    assert len(read(chat, twice, tools=[TOOL], parallel_tool_calls=False).tool_calls) == 1
    assert read(chat, twice, tools=[TOOL], tool_choice="none").content == twice
    assert read(chat, twice).content == twice


def test_answer_in_json_is_not_taken_for_a_call():
    for text in ('{"name": "Ada", "parameters": {}}', '{"name": "weather"}'):
        assert read(chat_format("llama3_1"), text, tools=[TOOL]).content == text


def test_parser_can_be_chosen_for_a_fine_tune():
    text = '{"name": "weather", "parameters": {}}'
    assert calls(read(chat_format("qwen2_5", tool_parser="llama-3"), text, tools=[TOOL])) == [("weather", {})]
    assert chat_format("qwen2_5", tool_parser="fallback").tools_as_text


def test_schema_beside_tools_allows_either_a_call_or_an_answer():
    parameters = {"properties": {"where": {"$ref": "#/$defs/City"}}, "$defs": {"City": {"enum": ["Oslo"]}}}
    tool = {"type": "function", "function": {"name": "weather", "parameters": parameters}}
    answer = {"type": "json_schema", "json_schema": {"schema": {"type": "array"}}}
    tokenizer = llguidance.LLTokenizer("byte")

    def allows(text, **body):
        schema = schema_for(ChatCompletions({"messages": HELLO, "tools": [tool]} | body).request)
        matcher = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_json_schema(schema), log_level=0)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    call = '{"name":"weather","arguments":{"where":"Oslo"}}'
    assert allows(call, response_format=answer)
    assert allows("[1]", response_format=answer)
    assert allows(call, tool_choice="required")
    assert not allows("[1]", tool_choice="required")
    assert not allows(call.replace("Oslo", "Rome"), tool_choice="required")
    assert calls(read(chat_format("qwen3_5_think"), call, tools=[tool], response_format=answer))
    assert read(chat_format("qwen3_5_think"), "[1]", tools=[tool], response_format=answer).content == "[1]"


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=weather>", "</function>", "<parameter=city>"),
    *("</parameter>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|python_tag|>", "<|tool_call>"),
    *("<tool_call|>", "call:weather{", "<|channel>", "<channel|>", "<", "</", "think>", "{", "}", "\n", " ", "é🙂"),
    *("weather", '{"name": "weather", "arguments": {}}', CALL_TEXT),
]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "glm4moe", "llama3_1", "gemma4", "phi3"])
@settings(max_examples=80)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.integers(0, 500), max_size=12))
def test_any_reply_at_all_reads_the_same_streamed_and_not(family, parts):
    chat = chat_format(family)
    ids = [token for part in parts for token in (chat.tokenizer.encode(part) if isinstance(part, str) else [part])]
    ids = [token for token in ids if token not in chat.stop_ids]
    whole, streamed = (read(chat, ids, tools=[TOOL], stream=stream) for stream in (False, True))

    assert whole == streamed
    assert whole.ids[:-1] == ids
    assert all(isinstance(arguments, dict) for _, arguments in calls(whole))
