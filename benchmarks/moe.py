"""Benchmark cases for the MoE layer of Qwen3-30B-A3B, routing included."""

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
from vllm_arc.ops.moe.adapters import ExpertAdapters
from vllm_arc.ops.moe.mlp import expert_mlp
from vllm_arc.ops.moe.routing import Routing, route

EXPERTS, TOP_K, HIDDEN, WIDTH = 128, 8, 2048, 768
_SHAPES = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
_ROUTING = Routing(EXPERTS, TOP_K)


def _inputs(tokens: int, count: int = EXPERTS) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Returns activations and router logits that reach more experts than any cache holds."""
    torch.manual_seed(1)
    return [(randn(tokens, HIDDEN), randn(tokens, count)) for _ in range(max(64 // tokens, 1))]


def _weights(count: int = EXPERTS) -> Iterator[list[torch.Tensor]]:
    torch.manual_seed(0)
    return ([randn(*shape, scale=0.02) for shape in _SHAPES] for _ in range(count))


def expert_layer(int4: bool, count: int = EXPERTS) -> experts.Experts:
    packed = [
        [experts.pack(quantize.sym_int4(w) if int4 else w, DTYPE) for w in projections]
        for projections in _weights(count)
    ]
    return experts.assemble(packed, "silu")


def layer_calls(
    layer: experts.Experts, tokens: int, adapters: ExpertAdapters | None = None
) -> list[Call]:
    """Returns calls that route `tokens` tokens among the layer's experts and run those experts."""
    routing = Routing(layer.count, TOP_K)

    def call(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return expert_mlp(x, layer, *route(logits, routing), adapters=adapters)

    return [partial(call, *pair) for pair in _inputs(tokens, layer.count)]


def expert_calls(tokens: int, int4: bool, count: int = EXPERTS) -> list[Call]:
    return layer_calls(expert_layer(int4, count), tokens)


def _adapted_calls(tokens: int) -> list[Call]:
    """Returns calls of the int4 layer in which every token has one adapter of rank 16."""
    layer, where = expert_layer(True), current_device().torch_device
    lora_indices = torch.zeros(tokens, dtype=torch.int64, device=where)
    adapters = ExpertAdapters.empty(layer, 1, 16, DTYPE, lora_indices)
    for a, b in adapters.matrices(0):
        a.normal_(0, 0.02)
        b.normal_(0, 0.02)
    return layer_calls(layer, tokens, adapters)


def experts_used(tokens: int) -> float:
    """Returns how many experts `tokens` tokens reach, on average."""
    return EXPERTS * (1 - (1 - TOP_K / EXPERTS) ** tokens)


def _blocks(topk_ids: torch.Tensor, block_m: int) -> tuple[torch.Tensor | None, ...]:
    """Returns what vLLM's moe_align_block_size would, for blocks of `block_m` rows.

    That is the token-expert pairs sorted into padded blocks, each block's expert, and the padded
    number of pairs.
    """
    chosen = topk_ids.flatten()
    if 4 * len(chosen) <= EXPERTS:  # vLLM then gives each pair a block
        return None, chosen, chosen.new_full((1,), len(chosen) * block_m)
    members = [(chosen == expert).nonzero()[:, 0].int() for expert in range(EXPERTS)]
    padded = [pad(own, (0, -len(own) % block_m), value=len(chosen)) for own in members]
    order = torch.cat(padded)
    owners = [expert for expert, own in enumerate(padded) for _ in range(len(own) // block_m)]
    return order, chosen.new_tensor(owners), chosen.new_full((1,), len(order))


def _triton(tokens: int, int4: bool) -> list[Call]:
    """Prepares vLLM's Triton GEMMs on the same values in bf16, with its settings for the card.

    vLLM compiles the steps around them for CUDA alone. So the routing and the activation are ours,
    the sum is torch's, and the sorting is left out of the time.
    """
    import triton.language
    from vllm.model_executor.layers.fused_moe.fused_moe import (
        invoke_fused_moe_triton_kernel,
        try_get_optimal_moe_config,
    )

    def values(weight: torch.Tensor) -> torch.Tensor:
        return reference.dequantize(quantize.sym_int4(weight)).to(DTYPE) if int4 else weight

    matrices = [list(map(values, projections)) for projections in _weights()]
    gate_up = torch.stack([torch.cat(projections[:2]) for projections in matrices])
    down = torch.stack([projections[2] for projections in matrices])
    config = try_get_optimal_moe_config(gate_up.shape, down.shape, TOP_K, None, tokens)
    settings = config, triton.language.bfloat16, *[False] * 5  # nothing is quantized

    def call(x: torch.Tensor, logits: torch.Tensor, plan: tuple[object, ...]) -> torch.Tensor:
        _, weights = route(logits, _ROUTING)

        def grouped_gemm(rows: torch.Tensor, stacked: torch.Tensor) -> torch.Tensor:
            out = rows.new_empty((tokens, TOP_K, stacked.shape[1]))
            weighted, top_k = (True, 1) if stacked is down else (False, TOP_K)
            invoke_fused_moe_triton_kernel(
                rows, stacked, out, None, None, weights, *plan, weighted, top_k, *settings
            )
            return out

        activated = gated_activation(grouped_gemm(x, gate_up), "silu")
        return grouped_gemm(activated.flatten(0, 1), down).sum(1)

    return [
        partial(call, x, logits, _blocks(route(logits, _ROUTING)[0], config["BLOCK_SIZE_M"]))
        for x, logits in _inputs(tokens)
    ]


def cases() -> Iterator[Case]:
    is_gpu, weights = current_device().is_gpu, 3 * WIDTH * HIDDEN
    for tokens in (1, 16, 1024) if full_size() else (1,):
        for int4 in (False, True):
            size = experts_used(tokens) * weights * (0.5 + 2 / 128 if int4 else 2)
            work = ("GB/s", size) if tokens < 1024 else ("TFLOP/s", 2.0 * tokens * TOP_K * weights)
            peers = {"vLLM Triton bf16": partial(_triton, tokens, int4)} if is_gpu else {}
            yield Case(
                f"moe {'int4' if int4 else 'bf16'} {tokens}",
                *work,
                partial(expert_calls, tokens, int4),
                peers,
            )
        # Its work is counted as the int4 layer's alone, so the two rates show what LoRA costs.
        yield Case(f"moe int4 with LoRA {tokens}", *work, partial(_adapted_calls, tokens), {})
