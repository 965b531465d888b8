"""One conversation gives one prompt, whichever API it comes in and however that API spells it."""

from random import Random

import pytest

from rollmesh.config.model import ModelConfig
from rollmesh_gateway.http.dialects.anthropic import Messages
from rollmesh_gateway.http.dialects.chat import ChatCompletions
from rollmesh_gateway.http.dialects.responses.dialect import Responses
from rollmesh_gateway.http.errors import ApiError
from rollmesh_gateway.text.chat_format import ChatFormat
from rollmesh_gateway.text.prompt_encoder import PieceCache
from rollmesh_gateway.text.tokenizer import ByteTokenizer
from tests.gateway.harness import HELLO, ScriptedEngine, running_gateway
from tests.gateway.http.dialects import conversations
from tests.gateway.http.dialects.conversations import BILLING
from tests.gateway.vocabularies import template_file

APIS = {
    ChatCompletions: conversations.as_chat,
    Responses: conversations.as_responses,
    Messages: conversations.as_anthropic,
}
TEMPLATES = sorted(template_file("any").parent.glob("*.jinja"))


def in_each_api(seed):
    random = Random(seed)
    conversation = conversations.random_conversation(random)
    return [dialect(spell(conversation, random)).request for dialect, spell in APIS.items()]


def test_every_api_gives_the_same_messages_and_tools():
    for seed in range(500):
        # As text, since a template may write out an object in the order of its keys.
        chat, *others = (repr((one.messages, one.tools, one.continues)) for one in in_each_api(seed))
        assert others == [chat, chat], f"seed {seed}"


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda file: file.stem)
def test_every_api_gives_the_same_prompt(template):
    tokenizer = ByteTokenizer()
    tokenizer.named_tokens["bos_token"] = "<s>"
    chat_format = ChatFormat(ModelConfig(name="policy").model_copy(update={"chat_template": template}), tokenizer)
    for number in range(3):
        prompts = [chat_format.prompt(one, PieceCache(), 1 << 20) for one in in_each_api(f"{template.stem} {number}")]
        chat, *others = (tokenizer.decode(prompt.ids) for prompt in prompts)
        assert others == [chat, chat]


def blocks(texts):
    return [{"type": "text", "text": text} for text in texts]


SYSTEM_PROMPTS = {
    "chat": lambda content: ChatCompletions({"messages": [{"role": "system", "content": content}, *HELLO]}),
    "developer": lambda content: ChatCompletions({"messages": [{"role": "developer", "content": content}, *HELLO]}),
    "responses": lambda content: Responses({"input": [{"role": "developer", "content": content}, *HELLO]}),
    "anthropic": lambda content: Messages({"system": content, "messages": HELLO}),
    "anthropic message": lambda content: Messages({"messages": [{"role": "system", "content": content}, *HELLO]}),
}


@pytest.mark.parametrize("api", SYSTEM_PROMPTS)
@pytest.mark.parametrize(
    ("content", "kept"),
    [
        (f"{BILLING}\nBe brief.", "Be brief."),
        (f"{BILLING}\r\n  Be brief.\n", "  Be brief.\n"),
        (f"{BILLING}\n{BILLING.title()}\nBe brief.", "Be brief."),
        (blocks([f"{BILLING}\nBe brief.", "Be kind."]), "Be brief.\nBe kind."),
        (blocks(["Be brief.", BILLING, "Be kind."]), "Be brief.\nBe kind."),
        (BILLING, None),
        (blocks([f"{BILLING}\n"]), None),
        (f"Never write\n{BILLING}", f"Never write\n{BILLING}"),
        (blocks(["x-anthropic-billing-header is a secret."]), "x-anthropic-billing-header is a secret."),
    ],
)
def test_only_the_billing_line_leaves_a_system_prompt(api, content, kept):
    system = [{"role": "system", "content": kept}] if kept else []
    assert SYSTEM_PROMPTS[api](content).request.messages == [*system, *HELLO]


def test_billing_line_stays_where_a_user_or_a_tool_wrote_it():
    messages = [{"role": "user", "content": BILLING}, {"role": "tool", "content": BILLING, "tool_call_id": "1"}]
    assert ChatCompletions({"messages": messages}).request.messages == messages


@pytest.mark.parametrize("dialect", APIS)
def test_conversation_of_only_a_billing_line_is_refused(dialect):
    messages = [{"role": "system", "content": BILLING}]
    with pytest.raises(ApiError, match=r"messages|input"):
        dialect({"input" if dialect is Responses else "messages": messages})


async def test_instructions_of_only_a_billing_line_cost_the_next_response_no_turn(tmp_path):
    engine = ScriptedEngine()
    async with running_gateway(tmp_path, engine) as client:
        first = await client.request("/v1/responses", {"instructions": BILLING, "input": "Hello"})
        following = {"instructions": BILLING, "input": "Hello", "previous_response_id": first.json["id"]}
        await client.request("/v1/responses", following)
        await client.chat([*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO])
    assert engine.asked[-2][0] == engine.asked[-1][0]


def test_replies_of_two_speakers_stay_apart():
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    messages = [
        {"role": "assistant", "content": "Look it up.", "name": "planner"},
        {"role": "assistant", "content": "", "name": "coder", "tool_calls": [call]},
    ]
    assert ChatCompletions({"messages": messages}).request.messages == messages


def test_system_message_for_one_turn_is_gone_in_the_next():
    notice = {"role": "system", "content": "Hurry."}
    passing, reply = notice | {"clear_at": "next_user_message"}, {"role": "assistant", "content": "Hi"}
    request = Messages({"messages": [*HELLO, passing, reply, *HELLO, passing]}).request
    assert request.messages == [*HELLO, reply, *HELLO, notice]


def test_reasoning_that_only_its_provider_can_read_is_left_out():
    reply = {"role": "assistant", "content": "Hi"}
    redacted = reply | {"content": [{"type": "redacted_thinking", "data": "x"}, *blocks(["Hi"])]}
    encrypted = {"type": "reasoning", "summary": [], "encrypted_content": "x"}
    assert Messages({"messages": [*HELLO, redacted]}).request.messages == [*HELLO, reply]
    assert Responses({"input": [*HELLO, encrypted, reply]}).request.messages == [*HELLO, reply]


def test_tools_that_a_search_found_are_named_in_its_result():
    found = [{"type": "tool_reference", "tool_name": name} for name in ("Read", "Edit")]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": found}]}
    assert Messages({"messages": [result]}).request.messages[0]["content"] == "Read\nEdit"
