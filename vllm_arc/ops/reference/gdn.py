"""The reference for a gated delta net layer."""

import torch
from torch.nn import functional

from vllm_arc.ops.gated_delta import GatedDeltaParams
from vllm_arc.ops.reference.fused import rms_norm
from vllm_arc.ops.reference.recurrence import recur
from vllm_arc.ops.state_pages import StateBatch


def _delta_inputs(
    projected: torch.Tensor, gate_inputs: torch.Tensor, rule: GatedDeltaParams
) -> list[torch.Tensor]:
    """Returns the queries, keys, values, output gates, and the inputs of beta and of the decay,
    each [T, ...]."""
    groups, keys = rule.key_heads if rule.grouped else 1, rule.key_heads * rule.key_size
    widths = [width // groups for width in (keys, keys, rule.width, rule.width)]
    first, second = (x.float().unflatten(1, (groups, -1)) for x in (projected, gate_inputs))
    return [part.flatten(1) for part in (*first.split(widths, -1), *second.chunk(2, -1))]


def gated_delta(
    projected: torch.Tensor,
    gate_inputs: torch.Tensor,
    conv_states: torch.Tensor,
    states: torch.Tensor,
    batch: StateBatch,
    rule: GatedDeltaParams,
) -> torch.Tensor:
    """Applies the rule token by token, updating `conv_states` and `states` in place. Returns the
    output for the tokens that belong to a sequence."""
    *mixed, z, b, a = _delta_inputs(projected, gate_inputs, rule)
    inputs, ratio = torch.cat(mixed, -1), rule.value_heads // rule.key_heads
    decays = (-rule.decay_rates * functional.softplus(a + rule.dt_bias)).exp()
    betas = rule.beta_scale * b.sigmoid()

    def unit(x: torch.Tensor) -> torch.Tensor:
        x = x.view(rule.key_heads, -1, 1).repeat_interleave(ratio, 0)
        return x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt()

    def delta(token: int, seen: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        convolved = functional.silu((seen * rule.conv_weight).sum(0))
        q, k, v = convolved.split([part.shape[1] for part in mixed])
        decay, k = decays[token, :, None, None], unit(k)
        correction = betas[token, :, None, None] * (v.view(len(k), -1, 1) - state * decay @ k)
        return k, correction, decay, unit(q) * rule.key_size**-0.5

    outputs = recur(inputs, conv_states, states, batch, delta)
    normed, z = rms_norm(outputs, rule.norm_weight, rule.epsilon).flatten(1), z[: len(outputs)]
    return normed * (z.sigmoid() if rule.sigmoid_gate else functional.silu(z))
