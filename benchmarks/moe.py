"""The experts of Qwen3-30B-A3B, with their routing."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.cases import DTYPE, Case, randn
from benchmarks.timing import Call
from vllm_arc import device
from vllm_arc.ops import quantize, reference
from vllm_arc.ops.moe import experts
from vllm_arc.ops.moe.mlp import expert_mlp
from vllm_arc.ops.moe.routing import Routing, route

EXPERTS, TOP_K, HIDDEN, WIDTH = 128, 8, 2048, 768
_SHAPES = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
_ROUTING = Routing(EXPERTS, TOP_K)


def _inputs(tokens: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Enough different routings to go through all the experts, which no cache holds."""
    torch.manual_seed(1)
    return [(randn(tokens, HIDDEN), randn(tokens, EXPERTS)) for _ in range(max(64 // tokens, 1))]


def _weights() -> Iterator[list[torch.Tensor]]:
    torch.manual_seed(0)
    return ([randn(*shape, scale=0.02) for shape in _SHAPES] for _ in range(EXPERTS))


def _ours(tokens: int, int4: bool) -> list[Call]:
    packed = [
        [experts.pack(quantize.sym_int4(w) if int4 else w, DTYPE) for w in three]
        for three in _weights()
    ]
    layer = experts.assemble(packed, "silu")

    def call(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return expert_mlp(x, layer, *route(logits, _ROUTING))

    return [partial(call, *pair) for pair in _inputs(tokens)]


def _triton(tokens: int, int4: bool) -> list[Call]:
    """vLLM's fused experts in bf16, of the same values. It needs vLLM's CUDA build for the steps
    around its Triton kernel, and is given our router."""
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    def values(weight: torch.Tensor) -> torch.Tensor:
        return reference.dequantize(quantize.sym_int4(weight)).to(DTYPE) if int4 else weight

    matrices = [list(map(values, three)) for three in _weights()]
    gate_up = torch.stack([torch.cat(three[:2]) for three in matrices])
    down = torch.stack([three[2] for three in matrices])

    def call(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        choices, weights = route(logits, _ROUTING)
        return fused_experts(x, gate_up, down, weights, choices)

    return [partial(call, *pair) for pair in _inputs(tokens)]


def cases() -> Iterator[Case]:
    is_gpu, weights = device.current().is_gpu, 3 * WIDTH * HIDDEN
    for tokens in (1, 16, 1024) if is_gpu else (1,):
        for int4 in (False, True):
            used = EXPERTS * (1 - (1 - TOP_K / EXPERTS) ** tokens)  # on average
            size = used * weights * (0.5 + 2 / 128 if int4 else 2)
            work = ("GB/s", size) if tokens < 1024 else ("TFLOP/s", 2.0 * tokens * TOP_K * weights)
            peers = {"vLLM Triton bf16": partial(_triton, tokens, int4)} if is_gpu else {}
            yield Case(
                f"moe {'int4' if int4 else 'bf16'} {tokens}",
                *work,
                partial(_ours, tokens, int4),
                peers,
            )
