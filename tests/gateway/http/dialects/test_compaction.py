"""Summaries that stand for the start of a conversation."""

import pytest

from tests.gateway.harness import HELLO
from tests.gateway.http.dialects.test_responses import ask

pytestmark = pytest.mark.asyncio(loop_scope="module")

EARLIER = [*HELLO, {"role": "assistant", "content": "A long story."}]
NEXT = {"role": "user", "content": "Go on."}


async def test_compact_route_has_the_policy_write_a_recorded_summary(pod):
    pod.script("We said hello.")
    compacted = await pod.openai.responses.compact(model="m", input=EARLIER)
    [record] = await pod.gateway.records()
    assert record.completion_ids
    assert "A long story." in pod.engine.last_prompt
    assert [item.type for item in compacted.output] == ["message", "compaction"]
    await ask(pod, input=[*(item.to_dict() for item in compacted.output), NEXT])
    assert [text in pod.engine.last_prompt for text in ("Hello", "We said hello.", "story")] == [True, True, False]


@pytest.mark.parametrize("stream", [False, True])
async def test_triggered_summary_reads_as_anthropics_block_does(pod, stream):
    pod.script("We said hello.")
    [item] = (await ask(pod, stream, input=[*EARLIER, {"type": "compaction_trigger"}])).output
    await ask(pod, input=[item, NEXT], instructions="Be brief.")
    block = {"role": "assistant", "content": [{"type": "compaction", "content": "We said hello."}]}
    await pod.anthropic.messages.create(model="m", max_tokens=9, system="Be brief.", messages=[*EARLIER, block, NEXT])
    assert pod.engine.asked[-2][0] == pod.engine.asked[-1][0]


async def test_compaction_with_no_readable_summary_is_left_out(pod):
    await ask(pod, input=[*HELLO, {"type": "compaction", "encrypted_content": "gAAAA"}, NEXT])
    failed = {"role": "assistant", "content": [{"type": "compaction", "content": None}]}
    await pod.anthropic.messages.create(model="m", max_tokens=9, messages=[*HELLO, failed, NEXT])
    await pod.gateway.chat([*HELLO, NEXT])
    assert pod.engine.asked[-3][0] == pod.engine.asked[-2][0] == pod.engine.asked[-1][0]
