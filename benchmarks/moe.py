"""The experts of Qwen3-30B-A3B, with their routing."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.functional import pad

from benchmarks.cases import DTYPE, Case, randn
from benchmarks.timing import Call, full_size
from vllm_arc.device import current_device
from vllm_arc.ops import quantize, reference
from vllm_arc.ops.activation import gated_activation
from vllm_arc.ops.moe import experts
from vllm_arc.ops.moe.mlp import expert_mlp
from vllm_arc.ops.moe.routing import Routing, route

EXPERTS, TOP_K, HIDDEN, WIDTH = 128, 8, 2048, 768
_SHAPES = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
_ROUTING = Routing(EXPERTS, TOP_K)


def _inputs(tokens: int, count: int = EXPERTS) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Enough different routings to go through all the experts, which no cache holds."""
    torch.manual_seed(1)
    return [(randn(tokens, HIDDEN), randn(tokens, count)) for _ in range(max(64 // tokens, 1))]


def _weights(count: int = EXPERTS) -> Iterator[list[torch.Tensor]]:
    torch.manual_seed(0)
    return ([randn(*shape, scale=0.02) for shape in _SHAPES] for _ in range(count))


def expert_calls(tokens: int, int4: bool, count: int = EXPERTS) -> list[Call]:
    packed = [
        [experts.pack(quantize.sym_int4(w) if int4 else w, DTYPE) for w in three]
        for three in _weights(count)
    ]
    layer, routing = experts.assemble(packed, "silu"), Routing(count, TOP_K)

    def call(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return expert_mlp(x, layer, *route(logits, routing))

    return [partial(call, *pair) for pair in _inputs(tokens, count)]


def _blocks(topk_ids: torch.Tensor, height: int) -> tuple[torch.Tensor | None, ...]:
    """The Triton kernel's plan: the pairs in padded blocks, each block's expert, and their size."""
    chosen = topk_ids.flatten()
    if 4 * len(chosen) <= EXPERTS:  # vLLM then gives each pair a block
        return None, chosen, chosen.new_full((1,), len(chosen) * height)
    members = [(chosen == expert).nonzero()[:, 0].int() for expert in range(EXPERTS)]
    padded = [pad(own, (0, -len(own) % height), value=len(chosen)) for own in members]
    order = torch.cat(padded)
    owners = [expert for expert, own in enumerate(padded) for _ in range(len(own) // height)]
    return order, chosen.new_tensor(owners), chosen.new_full((1,), len(order))


def _triton(tokens: int, int4: bool) -> list[Call]:
    """vLLM's Triton products in bf16, of the same values, with its settings for the card. The steps
    around them are compiled for CUDA alone, so routing and activation are ours, the sum is
    torch's, and sorting is left out of its time."""
    import triton.language
    from vllm.model_executor.layers.fused_moe.fused_moe import (
        invoke_fused_moe_triton_kernel,
        try_get_optimal_moe_config,
    )

    def values(weight: torch.Tensor) -> torch.Tensor:
        return reference.dequantize(quantize.sym_int4(weight)).to(DTYPE) if int4 else weight

    matrices = [list(map(values, three)) for three in _weights()]
    gate_up = torch.stack([torch.cat(three[:2]) for three in matrices])
    down = torch.stack([three[2] for three in matrices])
    config = try_get_optimal_moe_config(gate_up.shape, down.shape, TOP_K, None, tokens)
    settings = config, triton.language.bfloat16, *[False] * 5  # nothing is quantized

    def call(x: torch.Tensor, logits: torch.Tensor, plan: tuple[object, ...]) -> torch.Tensor:
        _, weights = route(logits, _ROUTING)

        def product(rows: torch.Tensor, by: torch.Tensor) -> torch.Tensor:
            out = rows.new_empty((tokens, TOP_K, by.shape[1]))
            weighted, uses = (True, 1) if by is down else (False, TOP_K)
            invoke_fused_moe_triton_kernel(
                rows, by, out, None, None, weights, *plan, weighted, uses, *settings
            )
            return out

        return product(gated_activation(product(x, gate_up), "silu").flatten(0, 1), down).sum(1)

    return [
        partial(call, x, logits, _blocks(route(logits, _ROUTING)[0], config["BLOCK_SIZE_M"]))
        for x, logits in _inputs(tokens)
    ]


def cases() -> Iterator[Case]:
    is_gpu, weights = current_device().is_gpu, 3 * WIDTH * HIDDEN
    for tokens in (1, 16, 1024) if full_size() else (1,):
        for int4 in (False, True):
            used = EXPERTS * (1 - (1 - TOP_K / EXPERTS) ** tokens)  # on average
            size = used * weights * (0.5 + 2 / 128 if int4 else 2)
            work = ("GB/s", size) if tokens < 1024 else ("TFLOP/s", 2.0 * tokens * TOP_K * weights)
            peers = {"vLLM Triton bf16": partial(_triton, tokens, int4)} if is_gpu else {}
            yield Case(
                f"moe {'int4' if int4 else 'bf16'} {tokens}",
                *work,
                partial(expert_calls, tokens, int4),
                peers,
            )
