"""Runners that share an issued token are kept from each other's leases."""

import asyncio
import contextlib
import secrets

import grpc
import pytest

from rollmesh.rpc import remote_terms
from rollmesh.rpc.client import bearer
from rollmesh.telemetry import spans
from rollmesh.v1 import scheduler_pb2 as pb
from rollmesh.v1.scheduler_pb2_grpc import SchedulerServiceStub
from rollmesh_runner.remote import identity
from tests.scheduler.harness import LOST, call_span, refused, scheduler

with_and_without_a_key = pytest.mark.parametrize("key", ["the owner's key", ""], ids=["key", "no key"])


class Runner:
    """It has a connection of its own. With no key, it sends only what the first release's RPCs had."""

    def __init__(self, mesh, channel, token, name, key):
        self.mesh, self.stub, self.token, self.name, self.key = mesh, SchedulerServiceStub(channel), token, name, key
        self.session, self.credential = secrets.token_hex(8), token

    async def call(self, method, **fields):
        if method in ("RegisterRunner", "LeaseAttempts", "Heartbeat", "Leave"):
            fields = {"runner": self.name, "session": self.session} | fields
        request = getattr(pb, f"{method}Request")(**fields)
        return await getattr(self.stub, method)(request, metadata=bearer(self.credential), wait_for_ready=True)

    async def register(self, *adopted):
        terms = {"protocol": remote_terms.PROTOCOL, "terms": remote_terms.terms(self.mesh.mesh.config)}
        reply = await self.call("RegisterRunner", adopted_attempt_ids=adopted, key=self.key, **terms)
        self.credential = reply.credential or self.token
        return list(reply.leases)

    async def lease(self):
        await self.register()
        [lease] = (await self.call("LeaseAttempts", limit=1)).leases
        return lease

    async def succeed(self, lease):
        await self.call("SealAttempt", attempt_id=lease.attempt_id)
        await self.call("FinishAttempt", attempt_id=lease.attempt_id, result=pb.Result(reward=1))
        assert (await self.mesh.rollout(lease.attempt_id.partition(".")[0])).rollout.result.reward == 1


@contextlib.asynccontextmanager
async def sharing(folder, **settings):
    """A scheduler with two rollouts, and a way to make runners that all hold one token."""
    async with scheduler(folder, **settings) as mesh, contextlib.AsyncExitStack() as channels:
        await mesh.submit("g", size=2)
        token = (await mesh.admin("IssueRunnerToken", name="lab")).token

        def runner(name, key=""):
            options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_reconnect_backoff_ms", 100)]
            channel = grpc.aio.insecure_channel(mesh.mesh.config.mesh.scheduler, options)
            channels.push_async_callback(channel.close)
            return Runner(mesh, channel, token, name, key)

        yield mesh, runner


@with_and_without_a_key
@pytest.mark.parametrize("others_key", ["another key", ""])
async def test_runner_cannot_touch_the_lease_of_another_with_the_same_token(tmp_path, key, others_key):
    async with sharing(tmp_path) as (mesh, runner):
        owner, other = runner("one", key), runner("two", others_key)
        lease, own = await owner.lease(), await other.lease()
        for method, fields in {"SealAttempt": {}, "FinishAttempt": {"result": LOST}}.items():
            with refused("PERMISSION_DENIED", "not this runner's"):
                await other.call(method, attempt_id=lease.attempt_id, **fields)
        beat = await other.call("Heartbeat", attempt_ids=[lease.attempt_id, own.attempt_id])
        assert beat.revoked_attempt_ids == [lease.attempt_id]
        for method in ("Heartbeat", "LeaseAttempts"):
            with refused("FAILED_PRECONDITION", "another runner has taken the name"):
                await other.call(method, runner="one")
        await other.call("Leave", runner="one")
        with refused("PERMISSION_DENIED"):
            await other.call("PostEvent", event=pb.Event(event_type="note", data_json="1"), event_id="a")
        with refused("PERMISSION_DENIED"):
            await other.call("GetRollout", rollout_id="g-0")
        smuggled = spans.export_request("runner", [call_span(lease)]).SerializeToString()
        await other.call("FinishAttempt", attempt_id=own.attempt_id, result=LOST, spans=smuggled)
        assert await other.register(lease.attempt_id) == []

        [untouched] = (await mesh.rollout("g-0")).attempts
        assert (untouched.runner, untouched.HasField("result"), len(untouched.spans)) == ("lab/one", False, 0)
        await owner.succeed(lease)


async def test_token_alone_or_a_made_up_credential_opens_no_lease_of_a_runner_with_a_key(tmp_path, database):
    async with sharing(tmp_path, database=database) as (mesh, runner):
        owner, other = runner("one", "a key"), runner("two", "another key")
        lease, _ = await owner.lease(), await other.lease()
        await mesh.stop()
        await mesh.start()
        for token in (owner.token, other.credential, other.credential.replace("two", "one")):
            with pytest.raises(grpc.aio.AioRpcError):
                await mesh.call(token, "FinishAttempt", attempt_id=lease.attempt_id, result=LOST)
            await mesh.export(token, call_span(lease, status=400))
        assert not (await mesh.rollout("g-0")).attempts[0].spans
        await mesh.export(owner.credential, call_span(lease, status=400))
        assert len((await mesh.rollout("g-0")).attempts[0].spans) == 1
        assert not (await owner.call("Heartbeat", attempt_ids=[lease.attempt_id])).revoked_attempt_ids
        await owner.succeed(lease)


@with_and_without_a_key
async def test_namesake_neither_adopts_nor_ends_the_leases_of_a_live_runner(tmp_path, key):
    async with sharing(tmp_path, lease_seconds=2) as (_, runner):
        owner, namesake = runner("one", key), runner("one", "another key")
        lease = await owner.lease()
        for adopted in ([lease.attempt_id], []):
            joining = asyncio.create_task(namesake.register(*adopted))
            while not (await asyncio.wait([joining], timeout=0.05))[0]:
                await owner.call("Heartbeat", attempt_ids=[lease.attempt_id])
            with refused("ABORTED", "holds leases under the name 'one'"):
                await joining
        await owner.succeed(lease)
        assert (await namesake.lease()).attempt_id == "g-1.1"


async def test_restarted_runner_proves_itself_with_its_key_and_its_earlier_life_is_shut_out(tmp_path):
    async with sharing(tmp_path) as (_, runner):
        before, after = runner("one", "a key"), runner("one", "a key")
        lease = await before.lease()
        assert await after.register(lease.attempt_id) == [lease]
        with refused("FAILED_PRECONDITION", "is over"):
            await before.call("FinishAttempt", attempt_id=lease.attempt_id, result=LOST)
        await after.succeed(lease)


async def test_runner_with_no_key_can_restart_and_finish_over_a_new_connection(tmp_path):
    async with sharing(tmp_path, lease_seconds=2) as (mesh, runner):
        await runner("two").register()
        await runner("one").lease()
        lease = await runner("one").lease()
        assert (await mesh.rollout("g-0")).attempts[0].result.cause == "runner_restarted"
        await mesh.export(runner("its sidecar").token, call_span(lease, status=400))
        assert len((await mesh.rollout("g-0")).attempts[1].spans) == 1
        await runner("a new connection").succeed(lease)


def test_key_outlasts_a_restart_and_no_two_live_runners_share_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with identity.runner_key("a:1", "one") as first, identity.runner_key("a:1", "one") as second:
        assert first != second
    with identity.runner_key("a:1", "one") as again:
        assert again == first
    with identity.runner_key("b:1", "one") as elsewhere:
        assert elsewhere != first
    assert {file.stat().st_mode & 0o777 for file in tmp_path.rglob("*.key")} == {0o600}
