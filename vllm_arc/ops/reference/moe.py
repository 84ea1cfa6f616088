"""References for MoE routing and the experts' MLP."""

from collections.abc import Sequence

import torch

from vllm_arc.ops.activation import RELU_SQUARED
from vllm_arc.ops.moe.routing import Routing
from vllm_arc.ops.reference.fused import gated_activation, relu_squared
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
    """`matrices` has each expert's gate, up and down; `biases` is those three, [experts, n].
    Ungated experts have only up and down."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert, (*inner, down) in enumerate(matrices):
        own = [None] * 3 if biases is None else [bias[expert] for bias in biases]
        halves = [linear(x, matrix, bias) for matrix, bias in zip(inner, own, strict=False)]
        if activation == RELU_SQUARED:
            hidden = relu_squared(*halves)
        elif activation == "clamped_swiglu":
            gated = halves[0].clamp(max=7)
            hidden = gated * (1.702 * gated).sigmoid() * (halves[1].clamp(-7, 7) + 1)
        else:
            hidden = gated_activation(torch.cat(halves, dim=-1), activation)
        share = (weights * (topk_ids == expert)).sum(-1, keepdim=True)
        out += share * linear(hidden, down, own[-1])
    return out


def adapted_expert_mlp(
    x: torch.Tensor,
    matrices: Sequence[Sequence[torch.Tensor]],
    activation: str,
    biases: Sequence[torch.Tensor] | None,
    topk_ids: torch.Tensor,
    weights: torch.Tensor,
    adapters: Sequence[Sequence[tuple[torch.Tensor, torch.Tensor]]],
    lora_indices: torch.Tensor,
) -> torch.Tensor:
    """Merges each token's adapter into the experts. An adapter has A [experts, rank, k] and B
    [experts, n, rank] for each projection, and a negative index stands for none."""
    out = expert_mlp(x, matrices, activation, biases, topk_ids, weights)
    for slot, factors in enumerate(adapters):
        merged = [
            [
                m.float() + b[e].float() @ a[e].float()
                for m, (a, b) in zip(own, factors, strict=True)
            ]
            for e, own in enumerate(matrices)
        ]
        adapted = expert_mlp(x, merged, activation, biases, topk_ids, weights)
        out = adapted.where(lora_indices[: len(x), None] == slot, out)
    return out
