"""The token store, and records as differences."""

import random
import sqlite3
from contextlib import closing

import numpy as np
import orjson
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from hypothesis import given
from hypothesis import strategies as st

from rollmesh.records.delta import CallContext, Differences, whole_conversations, whole_prompts
from rollmesh.runtime.database import sqlite_url
from rollmesh.v1 import gateway_pb2 as pb
from rollmesh_gateway.store import token_store
from tests.gateway.harness import HELLO, TOOL, ScriptedEngine, new_attempt, running_gateway
from tests.gateway.vocabularies import WORDS, byte_level

few = st.lists(st.integers(0, 2), max_size=6)


def on(database):
    return {"gateway": "127.0.0.1:0", "database": database}


@given(st.lists(st.tuples(few, few, few, few), max_size=25))
def test_differences_give_back_every_prompt_and_conversation(calls):
    differences, records = Differences(), []
    for index, (prompt, completion, messages, tools) in enumerate(calls):
        context = CallContext(np.array(prompt, np.int32), [orjson.dumps(m) for m in messages], orjson.dumps(tools))
        records.append(differences.shorten(context))
        records[-1].completion_ids.extend(completion)
        differences.remember(index, context, records[-1])

    assert [prompt.tolist() for prompt in whole_prompts(records)] == [call[0] for call in calls]
    assert [(c.messages, c.tools) for c in whole_conversations(records)] == [call[2:] for call in calls]


async def test_forty_turns_that_grow_to_32000_tokens_take_under_half_a_megabyte(tmp_path):
    words = random.Random(0)
    engine = ScriptedEngine(" ".join(WORDS), tokenizer=byte_level())
    async with running_gateway(tmp_path, engine) as client:
        messages = []
        for _ in range(40):
            messages.append({"role": "user", "content": " ".join(words.choices(WORDS, k=770))})
            messages.append((await client.chat(messages, tools=[TOOL])).message)
        records = await client.records(whole=False)

    assert 32_000 <= records[-1].prompt_tokens < 36_000
    assert whole_prompts(records)[-1].tolist() == engine.asked[-1][0]
    assert sum(file.stat().st_size for file in tmp_path.glob("tokens.db*")) < 500_000


async def test_conversations_that_take_turns_each_have_their_own_base(tmp_path):
    async with running_gateway(tmp_path, ScriptedEngine()) as client:
        conversations = [[{"role": "system", "content": name * 1000}] for name in "ab"]
        for messages in [*conversations, *[conversations[0]] * 20, conversations[1]]:
            messages += HELLO
            messages.append((await client.chat(messages)).message)
        records = await client.records(whole=False)

    assert max(len(record.prompt_ids) for record in records[2:]) < 40


async def test_restarted_gateway_adds_to_an_attempts_records(tmp_path, database):
    engine, attempt = ScriptedEngine(), new_attempt()
    for _ in range(2):
        async with running_gateway(tmp_path, engine, mesh=on(database)) as client:
            await client.chat(attempt=attempt, n=2)
            records = await client.records(attempt)

    assert [(record.call_index, list(record.prompt_ids)) for record in records] == [
        (index, engine.asked[0][0]) for index in range(4)
    ]
    assert len({sampling.seed for _, sampling in engine.asked}) == 4


async def test_only_closed_attempts_are_forgotten_and_they_stay_closed(tmp_path, database):
    closed, live = new_attempt(), new_attempt()
    async with running_gateway(tmp_path, mesh=on(database)) as client:
        await client.chat(attempt=closed)
        await client.chat(attempt=live)
        await client.close_attempt(closed)
        await client.admin.DeleteCalls(pb.DeleteCallsRequest(attempt_ids=[closed.attempt_id, live.attempt_id]))

        assert (len(await client.records(closed)), len(await client.records(live))) == (0, 1)
        assert (await client.chat(attempt=closed)).status == 403


async def test_reply_whose_record_cannot_be_stored_never_ends_well(tmp_path):
    async with running_gateway(tmp_path, ScriptedEngine()) as client:
        await client.chat()
        with closing(sqlite3.connect(tmp_path / "tokens.db")) as other:
            other.execute("ALTER TABLE gateway_calls RENAME TO away")
            whole, streamed = await client.chat(), await client.chat(stream=True)
            other.execute("ALTER TABLE away RENAME TO gateway_calls")
        await client.chat()
        records = await client.records()

    assert (whole.status, whole.recorded) == (503, False)
    assert "error" in streamed.events[-1]
    assert b"[DONE]" not in streamed.body
    assert [record.call_index for record in records] == [0, 1]


def test_migrations_make_the_tables_that_the_code_uses(tmp_path):
    url = sqlite_url(tmp_path / "tokens.db")
    token_store.TokenStore(url).close()
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "token_store_version"})
        assert compare_metadata(context, token_store.metadata) == []
