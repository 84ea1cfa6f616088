"""Self-test problems for MoE routing and the experts' MLP."""

from itertools import product
from typing import Any

import torch
from torch import Tensor

from vllm_arc.ops import reference
from vllm_arc.ops.moe import experts
from vllm_arc.ops.moe.mlp import expert_mlp
from vllm_arc.ops.moe.routing import Routing, route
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
    actual = expert_mlp(
        to_device(x),
        experts.assemble(packed, "silu", None, resident),
        *route(to_device(logits), routing),
    )
    yield actual, reference.expert_mlp(x, exact, "silu", None, *reference.route(logits, routing))


def grouped_routing() -> Pairs:
    for dtype, count in product((torch.float32, torch.float16, torch.bfloat16), (64, 256)):
        logits = torch.randn(5, count).to(dtype)
        routing = Routing(count, 8, True, True, 8, 4, 2.5, torch.randn(count) / 8)
        yield from zip(
            route(to_device(logits), to_device(routing)),
            reference.route(logits, routing),
            strict=True,
        )
