"""References for MoE routing and the experts' MLP."""

from collections.abc import Sequence

import torch

from vllm_arc.ops.moe.routing import Routing
from vllm_arc.ops.reference.fused import gated_activation
from vllm_arc.ops.reference.gemm import linear


def route(logits: torch.Tensor, by: Routing) -> tuple[torch.Tensor, torch.Tensor]:
    scores = logits.float().sigmoid() if by.sigmoid else logits.float().softmax(-1)
    keys = logits.float() if by.bias is None else scores + by.bias
    grouped = keys.unflatten(1, (by.groups, -1))
    counted = 1 if by.bias is None else min(2, grouped.shape[2])
    order = grouped.topk(counted).values.sum(-1).argsort(descending=True, stable=True)
    keys = grouped.masked_fill(order.argsort()[..., None] >= by.top_groups, -torch.inf).flatten(1)
    topk_ids = keys.argsort(descending=True, stable=True)[:, : by.top_k]
    weights = scores.gather(1, topk_ids)
    weights = by.scale * (weights / weights.sum(-1, keepdim=True) if by.renormalize else weights)
    return topk_ids.int(), weights * (1 if by.expert_scales is None else by.expert_scales[topk_ids])


def expert_mlp(
    x: torch.Tensor,
    matrices: Sequence[Sequence[torch.Tensor]],
    activation: str,
    biases: Sequence[torch.Tensor] | None,
    topk_ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """`matrices` has each expert's gate, up and down; `biases` is those three, [experts, n]."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert, (gate, up, down) in enumerate(matrices):
        own = [None] * 3 if biases is None else [bias[expert] for bias in biases]
        gated, linear_part = linear(x, gate, own[0]), linear(x, up, own[1])
        if activation == "clamped_swiglu":
            gated = gated.clamp(max=7)
            hidden = gated * (1.702 * gated).sigmoid() * (linear_part.clamp(-7, 7) + 1)
        else:
            hidden = gated_activation(torch.cat([gated, linear_part], dim=-1), activation)
        out += (weights * (topk_ids == expert)).sum(-1, keepdim=True) * linear(hidden, down, own[2])
    return out
