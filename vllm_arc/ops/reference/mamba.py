"""The reference for a Mamba-2 layer."""

import torch
from torch import Tensor
from torch.nn import functional

from vllm_arc.ops.mamba import GatedNorm, MambaParams
from vllm_arc.ops.reference.fused import rms_norm
from vllm_arc.ops.reference.recurrence import recur
from vllm_arc.ops.state_pages import StateBatch


def gated_norm(y: Tensor, projected: Tensor, norm: GatedNorm, groups: int) -> Tensor:
    """Returns the result, where the operation overwrites y."""
    gate = functional.silu(projected[: len(y), : y.shape[1]].float())
    before, after = (1, gate) if norm.gate_last else (gate, 1)
    y = y.float() * before
    if norm.weight is not None:
        y = rms_norm(y.unflatten(1, (groups, -1)), None, norm.epsilon).flatten(1) * norm.weight
    return y * after


def mamba2(
    projected: Tensor,
    conv_states: Tensor,
    states: Tensor,
    batch: StateBatch,
    params: MambaParams,
    norm: GatedNorm | None,
) -> Tensor:
    """Updates `conv_states` and `states` in place, token by token. Returns the output for the
    tokens that belong to a sequence."""
    _, inputs, dt = projected.float().split([params.width, params.channels, params.heads], 1)
    steps, skipped = functional.softplus(dt + params.dt_bias).clamp(*params.dt_limits), []

    def update(token: int, seen: Tensor, _: Tensor) -> tuple[Tensor, ...]:
        convolved = functional.silu((seen * params.conv_weight).sum(0) + params.conv_bias)
        x = convolved[: params.width].view(params.heads, -1, 1)
        shared = convolved[params.width :].view(2, params.groups, -1, 1)
        b, c = shared.repeat_interleave(params.heads // params.groups, 1)
        skipped.append(params.skips[:, None] * x[..., 0])
        step = steps[token, :, None, None]
        return b, step * x, (-params.decay_rates[:, None, None] * step).exp(), c

    y = (recur(inputs, conv_states, states, batch, update) + torch.stack(skipped)).flatten(1)
    return gated_norm(y, projected, norm, params.groups) if norm else y
