"""One attempt, from its lease to its result: run the agent, seal, grade, report."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc

from rollmesh.config import Config
from rollmesh.datasets import hide
from rollmesh.errors import UsageError, describe
from rollmesh.graders import Transcript
from rollmesh.records.calls import delivered, last_conversation, mesh_error, read_calls
from rollmesh.records.events import posted_reward
from rollmesh.rpc.client import bearer, persist
from rollmesh.rpc.credentials import AttemptClaims
from rollmesh.v1 import gateway_pb2, gateway_pb2_grpc, scheduler_pb2_grpc
from rollmesh.v1 import scheduler_pb2 as pb
from rollmesh_runner.grading.graders import Graders
from rollmesh_runner.launchers.agent_env import EnvTemplates
from rollmesh_runner.launchers.base import (
    AgentResult,
    AgentSpec,
    Launcher,
    agent_failure,
    infrastructure_failure,
    printable,
)
from rollmesh_runner.telemetry.spans import AttemptTrace

log = logging.getLogger(__name__)
# The second is what a runner gets once its token is revoked, or the run has a new secret.
_LEASE_IS_OVER = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNAUTHENTICATED)


@dataclass
class AttemptRunner:
    config: Config
    scheduler: scheduler_pb2_grpc.SchedulerServiceStub
    gateway: gateway_pb2_grpc.GatewayServiceStub
    launcher: Launcher
    graders: Graders
    on_result: Callable[[pb.Lease, pb.FinishAttemptRequest, pb.SealAttemptResponse], Awaitable[None]] | None = None
    """Is shown each sealed attempt and its result, just before the scheduler is."""

    def __post_init__(self) -> None:
        self._templates = EnvTemplates(self.config.agent.env)

    async def run(self, lease: pb.Lease) -> None:
        trace = AttemptTrace(lease)
        report = pb.FinishAttemptRequest(attempt_id=lease.attempt_id)
        sealed = pb.SealAttemptResponse()
        try:
            report.result.CopyFrom(await self._play(lease, trace, report, sealed))
            if self.on_result and report.result.fault != pb.FAULT_INFRASTRUCTURE:
                await self.on_result(lease, report, sealed)
        except Exception as error:
            if _lease_is_over(error):
                return
            log.exception("attempt %s broke", lease.attempt_id)
            report.result.CopyFrom(infrastructure_failure("runner_error", describe(error)))
            # What this machine lacks, such as memory, would otherwise use up the queue's attempts in an instant.
            await asyncio.sleep(1)
        report.spans = trace.finish(report.result).SerializeToString()
        try:
            await persist(lambda: self.scheduler.FinishAttempt(report))
        except grpc.aio.AioRpcError as error:
            log.warning("the result of attempt %s was refused: %s", lease.attempt_id, error.details())

    async def _play(
        self, lease: pb.Lease, trace: AttemptTrace, report: pb.FinishAttemptRequest, sealed: pb.SealAttemptResponse
    ) -> pb.Result:
        """Fills in `report` and `sealed` on the way."""
        task = json.loads(lease.task_json)
        with trace.span("agent"):
            agent = await self._run_agent(lease, hide(task, self.config.data.hidden))
        report.output_json, report.log = agent.output_json, agent.log
        if agent.failure.fault == pb.FAULT_INFRASTRUCTURE:
            return agent.failure
        request = pb.SealAttemptRequest(attempt_id=lease.attempt_id)
        sealed.CopyFrom(await persist(lambda: self.scheduler.SealAttempt(request)))
        if sealed.mesh_error and (agent.failure.fault or not await self._only_others_failed(lease, sealed)):
            return infrastructure_failure("mesh_error", sealed.mesh_error)
        if agent.failure.fault:
            return agent.failure
        if posted := _last_event(sealed, "agent_output"):
            report.output_json = _posted_output(posted)
        if not self.config.grader:
            return _own_reward(sealed)
        rollout = await self._for_graders(lease, sealed) if self.graders.needs_rollout else None
        with trace.span("grader"):
            grade = await self.graders.grade(task, json.loads(report.output_json or "null"), rollout)
        return pb.Result(reward=grade.reward, reward_parts=grade.parts, cause=grade.cause, error=printable(grade.error))

    async def _only_others_failed(self, lease: pb.Lease, sealed: pb.SealAttemptResponse) -> bool:
        """An agent may do without a judge and still be scored. One that lost the policy never had its chance."""
        calls = (await read_calls(self.gateway, [lease.attempt_id], lease.sidecar_credential))[lease.attempt_id]
        others = {call.span_id for call in calls if call.model in self.config.model.others}
        return not mesh_error(calls, [span for span in sealed.call_spans if span.span_id not in others])

    async def _run_agent(self, lease: pb.Lease, task: dict[str, Any]) -> AgentResult:
        try:
            job = AgentSpec(lease.agent_credential, lease.sidecar_credential, task, self._templates.render(task))
        except UsageError as error:
            return AgentResult(agent_failure("bad_task", str(error)))
        return await self.launcher.run(job, lambda: self._time_limit(lease))

    async def _time_limit(self, lease: pb.Lease) -> None:
        request, token = gateway_pb2.GetHeldTimeRequest(attempt_id=lease.attempt_id), bearer(lease.sidecar_credential)
        deadline, held = time.monotonic() + self.config.agent.timeout, 0.0
        while (left := deadline + held - time.monotonic()) > 0:
            # A call that is still being held moves the deadline as fast as time passes.
            await asyncio.sleep(max(left, 0.2) if held else left)
            held = max(held, (await persist(lambda: self.gateway.GetHeldTime(request, metadata=token))).seconds)

    async def _for_graders(self, lease: pb.Lease, sealed: pb.SealAttemptResponse) -> Transcript:
        calls = (await read_calls(self.gateway, [lease.attempt_id], lease.sidecar_credential))[lease.attempt_id]
        others = self.config.model.others
        own = [call for call in delivered(calls, sealed.call_spans) if call.model not in others]
        return Transcript(
            id=AttemptClaims.of(lease.agent_credential).rollout_id,
            messages=last_conversation(calls, own),
            events=[{"event_type": event.event_type, "data": json.loads(event.data_json)} for event in sealed.events],
            calls=len(own),
            prompt_tokens=sum(call.prompt_tokens for call in own),
            completion_ids=[token for call in own for token in call.completion_ids],
            completion_tokens=sum(call.completion_tokens for call in own),
        )


def _lease_is_over(error: Exception) -> bool:
    return isinstance(error, grpc.aio.AioRpcError) and error.code() in _LEASE_IS_OVER


def _last_event(sealed: pb.SealAttemptResponse, event_type: str) -> pb.Event | None:
    return next((event for event in reversed(sealed.events) if event.event_type == event_type), None)


def _posted_output(event: pb.Event) -> str:
    """An output may be posted as a reward is, `{"value": ...}`, or as the event's whole data."""
    data = json.loads(event.data_json)
    return json.dumps(data["value"]) if isinstance(data, dict) and list(data) == ["value"] else event.data_json


def _own_reward(sealed: pb.SealAttemptResponse) -> pb.Result:
    if posted := _last_event(sealed, "reward"):
        return pb.Result(reward=posted_reward(json.loads(posted.data_json)))
    return pb.Result(cause="no_reward_posted", error="there is no grader, and the agent posted no valid reward")
