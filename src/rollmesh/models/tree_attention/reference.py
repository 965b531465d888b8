"""Attention over a tree as it is defined, which every kernel is held against. Its memory grows with the square."""

import torch
from torch import Tensor

from rollmesh.models.tree_attention.interface import Attention, Indices


def plain_attention(positions: Indices, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
    """In float32, for nodes in depth-first order with these depths."""
    visible = torch.zeros(len(positions), len(positions), dtype=torch.bool)
    path: list[int] = []
    for node, depth in enumerate(positions.tolist()):
        path = [*path[:depth], node]
        visible[node, path[-(attention.window or len(path)) :]] = True
    key, value = (states.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = (attention.scale or query.shape[3] ** -0.5) * query.float() @ key.mT
    scores = scores.masked_fill(~visible.to(scores.device), -torch.inf)
    if attention.sinks is not None:
        scores = torch.cat([scores, attention.sinks.float()[:, None, None].expand(1, -1, len(positions), 1)], dim=3)
    return scores.softmax(-1)[..., : len(positions)] @ value
