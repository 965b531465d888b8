"""A run's conversations as datasets in TRL's conversational formats."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rollmesh.client import Attempt, Call, Client, Rollout
from rollmesh.json_types import Json
from rollmesh_learner.algorithm.advantage import differ


@dataclass(frozen=True)
class _Conversation:
    messages: list[Json]
    """Those of the rollout's last call to the policy, and the reply."""
    given: int
    """How many of them come before the policy's first reply."""
    tools: list[Json]

    def row(self, **columns: Any) -> Json:
        return columns | ({"tools": self.tools} if self.tools else {})


class Conversations:
    """Only scored rollouts are used. `threshold` is the least reward that counts as good: by default, the mean."""

    def __init__(self, client: Client, split: str, threshold: float | None) -> None:
        self._client = client
        scored = [rollout for rollout in client.rollouts(split=split) if rollout.reward is not None]
        self._groups = [list(group) for _, group in itertools.groupby(scored, lambda rollout: rollout.group_id)]
        # The mean of equal rewards may be a rounding error above them.
        mean = min(fmean(map(_reward, scored)), max(map(_reward, scored))) if scored else 0.0
        self._threshold = mean if threshold is None else threshold

    def sft(self) -> Iterator[Json]:
        """The best rollout of each group, if it is good."""
        for group in self._groups:
            best = max(group, key=_reward)
            if _reward(best) >= self._threshold and (conversation := self._read(best)):
                yield conversation.row(messages=conversation.messages)

    def dpo(self) -> Iterator[Json]:
        """The best against the worst of each group, from the reply at which they part."""
        for group in (group for group in self._groups if differ([_reward(rollout) for rollout in group])):
            best, worst = self._read(max(group, key=_reward)), self._read(min(group, key=_reward))
            if best and worst and (fork := _fork(best.messages, worst.messages)):
                yield best.row(prompt=best.messages[:fork], chosen=best.messages[fork:], rejected=worst.messages[fork:])

    def kto(self) -> Iterator[Json]:
        """Every rollout, labelled as good or not."""
        for rollout in itertools.chain.from_iterable(self._groups):
            if one := self._read(rollout):
                label = _reward(rollout) >= self._threshold
                yield one.row(prompt=one.messages[: one.given], completion=one.messages[one.given :], label=label)

    def _read(self, rollout: Rollout) -> _Conversation | None:
        calls = [call for attempt in self._client.rollout(rollout.id).history[-1:] for call in policy_calls(attempt)]
        if not calls:
            return None
        last = calls[-1]
        given = min(len(call.messages) for call in calls if call.messages == last.messages[: len(call.messages)])
        return _Conversation([_for_templates(message) for message in (*last.messages, last.reply)], given, last.tools)


def policy_calls(attempt: Attempt) -> list[Call]:
    """Those that held a conversation and were answered."""
    made = [call for call in attempt.calls if call.delivered and call.messages]
    # A hosted policy's calls have no version, like a judge's, so there the first call's model is taken for it.
    return [call for call in made if call.policy_versions] or [call for call in made if call.model == made[0].model]


def _reward(rollout: Rollout) -> float:
    assert rollout.reward is not None
    return rollout.reward


def _fork(one: list[Json], other: list[Json]) -> int | None:
    """Where two conversations part, if that is at a reply of the model."""
    for index, pair in enumerate(zip(one, other, strict=False)):
        if pair[0] != pair[1]:
            return index if all(message["role"] == "assistant" for message in pair) else None
    return None


def _for_templates(message: Json) -> Json:
    """Chat templates take a call's arguments as an object, and have no use for its ID, which differs every time."""
    plain = {key: value for key, value in message.items() if key != "tool_call_id" and value}
    if calls := [call["function"] for call in message.get("tool_calls") or []]:
        plain["tool_calls"] = [{"type": "function", "function": call | {"arguments": _parsed(call)}} for call in calls]
    return plain | {"content": message.get("content") or ""}


def _parsed(call: Json) -> Any:
    try:
        return json.loads(call["arguments"])
    except (TypeError, ValueError):
        return call["arguments"]
