"""Self-test problems for MoE routing and the experts' MLP."""

from itertools import product
from typing import Any

import torch
from torch import Tensor

from vllm_arc.ops import reference
from vllm_arc.ops.deferred_norm import NormWeights
from vllm_arc.ops.moe import experts
from vllm_arc.ops.moe.adapters import ExpertAdapters
from vllm_arc.ops.moe.expert_gemv import as_shared_experts, expert_gemv
from vllm_arc.ops.moe.mlp import expert_mlp
from vllm_arc.ops.moe.routing import Routing, route
from vllm_arc.ops.quantized_linear import pack
from vllm_arc.ops.weight_formats import QuantizedWeight, WeightFormat
from vllm_arc.selftest.problems.operands import Pairs, randn, random_weight, to_device


def routed_experts(
    dtype: torch.dtype,
    weight_format: WeightFormat | None,
    group_size: int,
    tokens: int,
    resident: int | None = None,
) -> Pairs:
    """Routes each token to two of four experts. Several tokens take the grouped GEMM that holds
    that many rows."""

    def matrix(n: int, k: int) -> Tensor | QuantizedWeight:
        return (
            random_weight(dtype, weight_format, group_size, n, k)
            if weight_format
            else randn(dtype, n, k) / 16
        )

    stored = [(matrix(128, 256), matrix(128, 256), matrix(256, 128)) for _ in range(4)]
    packed: Any = [[experts.pack(to_device(m), dtype) for m in three] for three in stored]
    exact = [
        [m if isinstance(m, Tensor) else reference.dequantize(m) for m in three] for three in stored
    ]
    x, logits, routing = randn(dtype, tokens, 256), randn(dtype, tokens, 4), Routing(4, 2)
    layer, chosen = (
        experts.assemble(packed, "silu", None, resident),
        route(to_device(logits), routing),
    )
    expected_choice = reference.route(logits, routing)
    expected = reference.expert_mlp(x, exact, "silu", None, *expected_choice)
    yield expert_mlp(to_device(x), layer, *chosen), expected
    if tokens > 1:
        return

    # In decode, the layer can also produce a deferred RMSNorm, consume one, and run shared experts.
    norm_weight, gate = randn(dtype, 256), randn(dtype, 1, 1)
    norm = NormWeights(to_device(norm_weight), 1e-5)
    out, deferred = expert_gemv(to_device(x), layer, *chosen, residual=to_device(x), norm=norm)
    yield out, expected + x
    normed = reference.rms_norm(expected + x, norm_weight, 1e-5)
    expected, shared = reference.expert_mlp(normed, exact, "silu", None, *expected_choice), None
    if weight_format:
        both: Any = matrix(256, 256), matrix(256, 128)
        shared = as_shared_experts(layer, *(pack(to_device(one), dtype) for one in both))
        gate_up, down = map(reference.dequantize, both)
        activated = reference.gated_activation(reference.linear(normed, gate_up), "silu")
        expected += gate.float().sigmoid() * reference.linear(activated, down)
    assert deferred
    yield expert_gemv(deferred, layer, *chosen, shared, shared_gate=to_device(gate))[0], expected


def adapted_experts(dtype: torch.dtype) -> Pairs:
    """Tokens take turns with two adapters and none, in decode and in the grouped GEMM."""
    shapes = (64, 256), (64, 256), (256, 64)
    stored = [[randn(dtype, *shape) / 16 for shape in shapes] for _ in range(4)]
    layer = experts.assemble(
        [[experts.pack(to_device(m), dtype) for m in e] for e in stored], "silu"
    )
    lora_indices = (torch.arange(11) + 2) % 3 - 1
    adapters = ExpertAdapters.empty(layer, 2, 8, dtype, to_device(lora_indices))
    factors = [
        [(randn(dtype, 4, 8, k) / 8, randn(dtype, 4, n, 8) / 8) for n, k in shapes]
        for _ in range(2)
    ]
    for slot, own in enumerate(factors):
        for views, pair in zip(adapters.matrices(slot), own, strict=True):
            views[0].copy_(pair[0])
            views[1].copy_(pair[1])
    for tokens in (1, 11):
        x, chosen = (
            randn(dtype, tokens, 256),
            reference.route(torch.randn(tokens, 4), Routing(4, 2)),
        )
        topk_ids, weights = map(to_device, chosen)
        yield (
            expert_mlp(to_device(x), layer, topk_ids, weights, adapters=adapters),
            reference.adapted_expert_mlp(x, stored, "silu", None, *chosen, factors, lora_indices),
        )


def grouped_routing() -> Pairs:
    for dtype, count in product((torch.float32, torch.float16, torch.bfloat16), (64, 256)):
        logits = torch.randn(5, count).to(dtype)
        routing = Routing(count, 8, True, True, 8, 4, 2.5, torch.randn(count) / 8)
        yield from zip(
            route(to_device(logits), to_device(routing)),
            reference.route(logits, routing),
            strict=True,
        )
