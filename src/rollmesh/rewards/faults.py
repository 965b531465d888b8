"""Whose fault it is that a rollout has no reward."""

from rollmesh.rewards.worth import NoReward, Outcome
from rollmesh.v1 import scheduler_pb2 as pb


def outcome_of(result: pb.Result) -> Outcome:
    reward = result.reward if result.HasField("reward") else None
    return outcome_from(reward, fault_name(result), result.cause, result.penalized)


def outcome_from(reward: float | None, fault: str | None, cause: str | None, penalized: bool) -> Outcome:
    """From a result's fields as the client gives them."""
    if reward is not None:
        return reward
    if fault == "agent":
        return NoReward.AGENT_FAILED
    if fault or cause == "cancelled":
        return NoReward.LOST
    return NoReward.PENALIZED if penalized else NoReward.NOT_SCORED


def fault_name(result: pb.Result) -> str | None:
    return pb.Fault.Name(result.fault).removeprefix("FAULT_").lower() if result.fault else None
