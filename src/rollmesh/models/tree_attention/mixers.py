"""The layers that hybrid models have in place of attention, with their recurrences handed to a plan.

Each takes over the parts of transformers' own layer, under the same names, so that weights load and save as before.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, softplus
from transformers.activations import ACT2FN

from rollmesh.models.tree_attention.interface import Plan


class Mixer(torch.nn.Module):
    plan: Plan
    """Set before each pass, since not every model hands its mixers the pass's arguments."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        for name, part in (*original.named_parameters(recurse=False), *original.named_children()):
            setattr(self, name, part)
        self.training = original.training

    def _convolved(self, convolution: Any, inputs: Tensor) -> Tensor:
        nothing = inputs.new_zeros(convolution.kernel_size[0] - 1, inputs.shape[1])
        return self.plan.scan(partial(_convolve, convolution), nothing, inputs)


class ShortConvolution(Mixer):
    """LFM2's: a causal convolution between two gates."""

    in_proj: torch.nn.Module
    out_proj: torch.nn.Module

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        gate_in, gate_out, values = self.in_proj(hidden_states.squeeze(0)).chunk(3, dim=1)
        output: Tensor = self.out_proj(gate_out * self._convolved(self.conv, gate_in * values))
        return output[None]


class GatedDeltaNet(Mixer):
    """Qwen3.5's: a causal convolution, and then linear attention by the gated delta rule."""

    in_proj_qkv: torch.nn.Module
    in_proj_z: torch.nn.Module
    in_proj_a: torch.nn.Module
    in_proj_b: torch.nn.Module
    norm: torch.nn.Module
    out_proj: torch.nn.Module
    A_log: Tensor
    dt_bias: Tensor

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self._state_shape = original.num_v_heads, original.head_k_dim, original.head_v_dim
        self._widths = original.key_dim, original.key_dim, original.value_dim
        self._activate = ACT2FN[original.activation].forward
        # These are flash-linear-attention's kernels if it is installed. Older layers hold that choice themselves.
        source = sys.modules[type(original).__module__]
        self._chunked = getattr(original, "chunk_gated_delta_rule", source.torch_chunk_gated_delta_rule)
        self._stepwise = getattr(original, "recurrent_gated_delta_rule", source.torch_recurrent_gated_delta_rule)

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        states, size = hidden_states.squeeze(0), self._state_shape[2]
        mixed = self._activate(self._convolved(self.conv1d, self.in_proj_qkv(states)))
        log_decay = -self.A_log.float().exp() * softplus(self.in_proj_a(states).float() + self.dt_bias)
        empty = log_decay.new_zeros(self._state_shape)
        read = self.plan.scan(self._delta_rule, empty, mixed, log_decay, self.in_proj_b(states).sigmoid())
        gated = self.norm(read.reshape(-1, size), self.in_proj_z(states).reshape(-1, size))
        output: Tensor = self.out_proj(gated.reshape(len(states), -1))
        return output[None]

    def _delta_rule(self, before: Tensor, _: Tensor, mixed: Tensor, decay: Tensor, rate: Tensor) -> tuple[Tensor, Any]:
        """Padding has no decay and a rate of zero, so it leaves the state as it is."""
        heads, key_size, value_size = self._state_shape
        query, key, value = mixed.split(self._widths, dim=2)
        query, key = (part.unflatten(2, (-1, key_size)) for part in (query, key))
        query, key = (part.repeat_interleave(heads // part.shape[2], dim=2) for part in (query, key))
        # The stepwise kernel has no backward pass.
        rule = self._stepwise if mixed.shape[1] == 1 and not torch.is_grad_enabled() else self._chunked
        options = {"initial_state": before, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        with torch.autocast(mixed.device.type, enabled=False):  # it would round the state at every step
            output, after = rule(query, key, value.unflatten(2, (-1, value_size)), g=decay, beta=rate, **options)
        return output, after


MIXERS: dict[str, type[Mixer]] = {
    "Lfm2ShortConv": ShortConvolution,
    "Lfm2MoeShortConv": ShortConvolution,
    "Qwen3_5GatedDeltaNet": GatedDeltaNet,
    "Qwen3_5MoeGatedDeltaNet": GatedDeltaNet,
}
"""By the name of the class that each stands for."""


def _convolve(convolution: Any, before: Tensor, lengths: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Its state is the last few inputs."""
    joined = torch.cat([before, inputs], dim=1)
    output = conv1d(joined.mT, convolution.weight, convolution.bias, groups=convolution.groups).mT
    last = lengths[:, None] + torch.arange(before.shape[1], device=lengths.device)
    return output, joined.take_along_dim(last[..., None], dim=1)
