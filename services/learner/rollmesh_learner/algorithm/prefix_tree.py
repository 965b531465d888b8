"""A batch as a prefix tree, in which each distinct prefix is run once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from rollmesh.tokens import Tokens, shared_length
from rollmesh_learner.algorithm.types import Trajectory

Indices = npt.NDArray[np.int64]
Floats = npt.NDArray[np.float32]

# A long call is forwarded whole whatever the budget. Without this room, each fork from it would forward it again.
_ROOM_FOR_FORKS = 1.5


@dataclass(frozen=True)
class Targets:
    """Sampled tokens. One that several rollouts sampled at the same place has an entry for each."""

    nodes: Indices
    """The node whose logits predict the token."""
    ids: Indices
    sampler_logprobs: Floats
    advantages: Floats
    rollout_tokens: Indices
    """All that the token's rollout sampled, in this tree or another."""
    policy_versions: Indices

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, which: slice | Indices) -> Self:
        return type(self)(*(getattr(self, field.name)[which] for field in fields(self)))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        columns: list[Any] = [np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)]
        return cls(*columns)


@dataclass(frozen=True)
class PrefixTree:
    """Tokens in depth-first order, the longest path first. Calls that share no prefix give it several roots."""

    ids: Indices
    positions: Indices
    """Each node's depth, which is its place in every call that goes through it."""
    targets: Targets
    """In the order of their nodes."""

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class _Call:
    inputs: Tokens
    """The prompt and the completion, less its last token, which predicts nothing."""
    targets: Targets
    """Their nodes count along `inputs`."""


def micro_batches(trajectories: Sequence[Trajectory], token_budget: int) -> list[PrefixTree]:
    """Trees that hold each sampled token once between them, cut so that calls with a shared prefix stay together."""
    batches: list[list[_Call]] = []
    size = longest = 0
    for branch in _branches(_calls(trajectories)):
        path = branch[-1].inputs
        added = len(path) - shared_length(path, batches[-1][-1].inputs) if batches else 0
        if batches and size + added <= max(token_budget, _ROOM_FOR_FORKS * max(longest, len(path))):
            batches[-1] += branch
            size, longest = size + added, max(longest, len(path))
        else:
            batches.append(branch)
            size = longest = len(path)
    return [_grow(calls) for calls in batches]


def rows(trajectories: Sequence[Trajectory]) -> list[PrefixTree]:
    """A tree with no fork for each root-to-leaf path, which any causal model can run. Each token is in one of them."""
    return [_grow(branch) for branch in _branches(_calls(trajectories))]


def _calls(trajectories: Sequence[Trajectory]) -> list[_Call]:
    calls = []
    for trajectory in trajectories:
        rollout_tokens = trajectory.sampled_tokens
        for sample in trajectory.samples:
            if count := len(sample.completion_ids):
                targets = Targets(
                    nodes=np.arange(count) + len(sample.prompt_ids) - 1,
                    ids=sample.completion_ids.astype(np.int64),
                    sampler_logprobs=sample.logprobs,
                    advantages=np.full(count, trajectory.advantage, np.float32),
                    rollout_tokens=np.full(count, rollout_tokens),
                    policy_versions=np.full(count, sample.policy_version),
                )
                inputs = np.concatenate([sample.prompt_ids, sample.completion_ids[:-1]], dtype=np.int32)
                calls.append(_Call(inputs, targets))
    return calls


def _branches(calls: Sequence[_Call]) -> list[list[_Call]]:
    """The calls in depth-first order, in lists of which each ends with a leaf and holds only prefixes of it."""
    branches: list[list[_Call]] = []
    for call in sorted(calls, key=lambda call: call.inputs.tobytes()):
        if branches and shared_length(last := branches[-1][-1].inputs, call.inputs) == len(last):
            branches[-1].append(call)
        else:
            branches.append([call])
    return branches


def _grow(calls: Sequence[_Call]) -> PrefixTree:
    trunk = max((call.inputs for call in calls), key=len)
    path, nodes, size = trunk, np.arange(len(trunk)), len(trunk)
    ids, positions, targets = [trunk], [np.arange(size)], []
    # Forks from the trunk, the deepest first, continue its depth-first order.
    for call in sorted(calls, key=lambda call: (-shared_length(call.inputs, trunk), call.inputs.tobytes())):
        shared = shared_length(call.inputs, path)
        if added := len(call.inputs) - shared:
            ids.append(call.inputs[shared:])
            positions.append(np.arange(shared, shared + added))
            path, nodes = call.inputs, np.concatenate([nodes[:shared], np.arange(size, size + added)])
            size += added
        targets.append(replace(call.targets, nodes=nodes[call.targets.nodes]))
    joined = Targets.join(targets)
    in_order = joined[np.argsort(joined.nodes, kind="stable")]
    return PrefixTree(np.concatenate(ids, dtype=np.int64), np.concatenate(positions), in_order)
