import random as choosing

import pytest
import torch

from tests.kernels.test_moe import BF16, F16, Layer
from tests.support.memory import assert_matches, place, random
from vllm_arc.ops import reference
from vllm_arc.ops.activation import RELU_SQUARED
from vllm_arc.ops.moe import experts
from vllm_arc.ops.moe.adapters import ExpertAdapters
from vllm_arc.ops.moe.expert_gemv import max_tokens
from vllm_arc.ops.moe.mlp import expert_mlp
from vllm_arc.ops.weight_formats import INT4, MXFP4

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")


def adapted(layer, packed, lora_indices, ranks=(8, 3)):
    """Returns the slots, and the adapters that they hold."""
    slots = ExpertAdapters.empty(packed, len(ranks), max(ranks), layer.dtype, place(lora_indices))
    count, adapters = len(layer.exact), []
    for slot, rank in enumerate(ranks):
        adapters.append([])
        for (n, k), views in zip(
            (m.shape for m in layer.exact[0]), slots.matrices(slot), strict=True
        ):
            a = random(count, rank, k, dtype=layer.dtype, scale=k**-0.5)
            b = random(count, n, rank, dtype=layer.dtype, scale=rank**-0.5)
            views[0][:, :rank, :k], views[1][:, :n, :rank] = a, b
            adapters[-1].append((a, b))
    return slots, adapters


def check(layer, tokens, top_k=2, ranks=(8, 3), remote=(), resident=None):
    packed, lora_indices = (
        layer.assemble(resident),
        (torch.randperm(tokens) + 1) % (len(ranks) + 1) - 1,
    )
    slots, adapters = adapted(layer, packed, lora_indices, ranks)
    x, topk_ids, weights = layer.inputs(tokens, top_k)
    local = ~torch.isin(topk_ids, place(remote, torch.int32))
    values, shared = layer.exact, random(*x.shape, dtype=layer.dtype, scale=0.1)
    if tokens > max_tokens(packed, top_k):  # the grouped GEMM rounds each weight
        values = [[matrix.to(layer.dtype) for matrix in own] for own in values]
    problem = x, values, layer.activation, layer.biases, topk_ids, weights * local
    assert_matches(
        expert_mlp(x, packed, topk_ids.where(local, -1), weights, shared, adapters=slots),
        reference.adapted_expert_mlp(*problem, adapters, slots.lora_indices) + shared,
        roundings=10,
    )


@pytest.mark.parametrize("seed", range(6))
def test_each_token_gets_its_own_adapter(seed):
    draw = choosing.Random(seed)
    layer = Layer(
        draw.choice([F16, BF16]),
        count=draw.choice([4, 18]),
        hidden=draw.choice([32, 160, 1056]),
        width=draw.choice([8, 88]),
    )
    ranks = [draw.randint(1, 21) for _ in range(draw.randint(1, 4))]
    check(layer, draw.randint(1, 3) if seed % 2 else draw.randint(20, 40), 3, ranks, remote=[2])


@pytest.mark.slow_if_simulated
@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize("activation", ["gelu_tanh", "clamped_swiglu", RELU_SQUARED])
def test_activations_and_biases(tokens, activation):
    assert activation in experts.ACTIVATIONS
    check(Layer(F16, activation=activation, biased=True), tokens)


@pytest.mark.slow_if_simulated
@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize(("form", "group"), [(INT4, 64), (MXFP4, 32)], ids=["int4", "mxfp4"])
def test_quantized_and_offloaded_experts(form, group, tokens):
    check(Layer(BF16, form, group, width=96), tokens, resident=3 if form is INT4 else None)


@pytest.mark.parametrize("tokens", [3, 13])
def test_weights_that_are_not_finite_reach_only_their_own_tokens(tokens):
    layer, lora_indices = Layer(F16, count=12, hidden=32, width=32), torch.arange(tokens) % 3 - 1
    packed, (x, *chosen) = layer.assemble(), layer.inputs(tokens)
    slots, _ = adapted(layer, packed, lora_indices)
    clean = expert_mlp(x, packed, *chosen, adapters=slots)
    for a, b in slots.matrices(1):
        a[:, 0, 0], b[:, 1, 1] = torch.inf, torch.nan
    spoilt, own = expert_mlp(x, packed, *chosen, adapters=slots), slots.lora_indices == 1
    assert torch.equal(spoilt[~own], clean[~own]) and spoilt[own].isnan().all()
