"""What the scheduler and the gateway let a runner do with an issued token."""

import asyncio
import dataclasses

import pytest

from rollmesh.config import load_config
from rollmesh.rpc import remote_terms
from rollmesh.rpc.client import bearer, connect
from rollmesh.rpc.credentials import Role, Signer
from rollmesh.telemetry import spans
from rollmesh.v1 import gateway_pb2
from rollmesh.v1 import scheduler_pb2 as pb
from rollmesh.v1.gateway_pb2_grpc import GatewayServiceStub
from rollmesh_gateway.main import run as run_gateway
from tests.scheduler import harness
from tests.scheduler.harness import LOST, call_span, refused, scheduler
from tests.support.project import Project


class Runner:
    def __init__(self, mesh, token, session="first"):
        self.mesh, self.token, self.identity = mesh, token, {"runner": "box", "session": session}

    async def call(self, method, **fields):
        named = method in ("RegisterRunner", "LeaseAttempts", "Heartbeat", "Leave")
        return await self.mesh.call(self.token, method, **(self.identity if named else {}) | fields)

    async def register(self, **changes):
        fields = {"protocol": remote_terms.PROTOCOL, "terms": remote_terms.terms(self.mesh.mesh.config)}
        await self.call("RegisterRunner", **fields | changes)
        return self

    async def lease(self):
        [lease] = (await self.call("LeaseAttempts", limit=1)).leases
        return lease


async def joined(mesh, name):
    return await Runner(mesh, (await mesh.admin("IssueRunnerToken", name=name)).token).register()


async def test_runner_acts_only_on_its_own_leases(tmp_path):
    async with scheduler(tmp_path) as mesh:
        await mesh.submit("g", size=2)
        owner = await joined(mesh, "a")
        lease = await owner.lease()
        other = await joined(mesh, "b")
        own = await other.lease()
        for method, fields in {"SealAttempt": {}, "FinishAttempt": {"result": LOST}}.items():
            with refused("PERMISSION_DENIED", "not this runner's"):
                await other.call(method, attempt_id=lease.attempt_id, **fields)
        beat = await other.call("Heartbeat", attempt_ids=[lease.attempt_id, own.attempt_id])
        assert beat.revoked_attempt_ids == [lease.attempt_id]
        await mesh.export(other.token, call_span(lease), call_span(own))
        smuggled = spans.export_request("runner", [call_span(lease)]).SerializeToString()
        await other.call("FinishAttempt", attempt_id=own.attempt_id, result=LOST, spans=smuggled)
        await other.call("Leave")
        [untouched], [finished] = (await mesh.rollout("g-0")).attempts, (await mesh.rollout("g-1")).attempts
        assert (untouched.runner, untouched.HasField("result"), len(untouched.spans)) == ("a/box", False, 0)
        assert len(finished.call_spans) == 1
        for method in ("IssueRunnerToken", "RevokeRunnerToken", "ListRunnerTokens", "GetRollout"):
            with refused("PERMISSION_DENIED"):
                await owner.call(method)


async def test_revoking_ends_a_waiting_request_and_the_leases_and_outlives_a_restart(tmp_path, database):
    async with scheduler(tmp_path, database=database, max_attempts=1) as mesh:
        await mesh.submit("g")
        revoked, kept = await joined(mesh, "a"), await joined(mesh, "b")
        lease = await revoked.lease()
        waiting = asyncio.create_task(revoked.lease())
        await revoked.call("Heartbeat")
        await mesh.admin("RevokeRunnerToken", name="a")
        with refused("UNAUTHENTICATED", "revoked"):
            await waiting
        await mesh.gateway.closed[lease.attempt_id].wait()
        await mesh.stop()
        await mesh.start()
        assert (await kept.lease()).attempt_id == "g-0.2"
        with refused("UNAUTHENTICATED", "revoked"):
            await revoked.call("GetRun")
        with refused("UNAUTHENTICATED", "revoked"):
            await mesh.export(lease.sidecar_credential, call_span(lease))
        with refused("FAILED_PRECONDITION", "already has"):
            await mesh.admin("IssueRunnerToken", name="a")
        with refused("NOT_FOUND"):
            await mesh.admin("RevokeRunnerToken", name="c")
        with refused("INVALID_ARGUMENT", "letters, digits"):
            await mesh.admin("IssueRunnerToken", name="b/box")


async def test_new_secret_keeps_tokens_but_no_attempt_of_the_old_one_is_scored(tmp_path, monkeypatch):
    async with scheduler(tmp_path) as mesh:
        await mesh.submit("g")
        runner = await joined(mesh, "a")
        lease = await runner.lease()
        await mesh.stop()
        monkeypatch.setattr(harness, "SIGNER", Signer("the secret after a resume"))
        mesh.mesh = dataclasses.replace(mesh.mesh, signer=harness.SIGNER)
        await mesh.start()
        with refused("FAILED_PRECONDITION", "is over"):
            await runner.call("SealAttempt", attempt_id=lease.attempt_id)
        with refused("ABORTED"):
            await runner.call("Heartbeat")
        await runner.register()
        assert (await runner.lease()).attempt_id == "g-0.2"


async def test_leaving_costs_a_rollout_no_attempt_and_a_namesake_shuts_the_earlier_out(tmp_path):
    async with scheduler(tmp_path, max_attempts=1) as mesh:
        await mesh.submit("g")
        first = await joined(mesh, "a")
        await first.lease()
        await first.call("Leave")
        assert (await mesh.admin("GetRun")).runners == []
        second = await Runner(mesh, first.token, "second").register()
        assert (await second.lease()).attempt_id == "g-0.2"
        with refused("FAILED_PRECONDITION", "another runner has taken the name"):
            await first.call("Heartbeat")
        await first.call("Leave")
        assert (await mesh.rollout("g-0")).rollout.state == pb.ROLLOUT_STATE_RUNNING


async def test_another_protocol_or_agent_is_refused_with_the_reason(tmp_path):
    (tmp_path / "a.py").write_text("def run(): return 1")
    async with scheduler(tmp_path) as mesh:
        runner, terms = await joined(mesh, "a"), remote_terms.terms(mesh.mesh.config)
        with refused("FAILED_PRECONDITION", f"speaks protocol 99, and the trainer {remote_terms.PROTOCOL}"):
            await runner.register(protocol=99)
        with refused("FAILED_PRECONDITION", 'agent.entry is "b:run" here, and "a:run" there'):
            await runner.register(terms=terms | {"agent.entry": '"b:run"'})
        (tmp_path / "a.py").write_text("def run(): return 2")
        with refused("FAILED_PRECONDITION", "the code differs in a.py"):
            await runner.register(terms=terms)
        assert remote_terms.differences(remote_terms.terms(mesh.mesh.config), terms, same_code=False) == []


@pytest.mark.parametrize("method", ["ListCalls", "GetHeldTime"])
async def test_gateway_takes_no_issued_token_and_a_leases_credential_only_for_that_attempt(tmp_path, method):
    async with scheduler(tmp_path / "scheduler") as mesh:
        await mesh.submit("g", size=2)
        runner = await joined(mesh, "a")
        own, other = await runner.lease(), await runner.lease()
    address = mesh.mesh.config.mesh.scheduler
    config = load_config(Project(tmp_path).folder, [f"mesh.gateway={address}"])
    gateway = asyncio.create_task(run_gateway(dataclasses.replace(mesh.mesh, config=config)))
    async with connect(address) as channel:
        stub = GatewayServiceStub(channel)

        async def ask(token, lease):
            options = {"metadata": bearer(token), "wait_for_ready": True}
            if method == "GetHeldTime":
                return [await stub.GetHeldTime(gateway_pb2.GetHeldTimeRequest(attempt_id=lease.attempt_id), **options)]
            request = gateway_pb2.ListCallsRequest(attempt_ids=[lease.attempt_id])
            return [reply async for reply in stub.ListCalls(request, **options)]

        assert len(await ask(own.sidecar_credential, own)) == 1
        with refused("PERMISSION_DENIED", "another attempt"):
            await ask(own.sidecar_credential, other)
        with refused("PERMISSION_DENIED", Role.AGENT):
            await ask(own.agent_credential, own)
        with refused("UNAUTHENTICATED"):
            await ask(runner.token, own)
    gateway.cancel()
    await asyncio.wait([gateway])
