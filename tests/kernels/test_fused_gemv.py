"""GEMVs on both sides of a deferred RMSNorm, with side projections and shared experts."""

import pytest
import torch

from tests.kernels.test_moe import Layer
from tests.kernels.test_quantized_linear import random_quantized
from tests.support.memory import assert_matches, place, random
from vllm_arc.ops import quantized_linear, reference
from vllm_arc.ops.deferred_norm import NormWeights
from vllm_arc.ops.fused_gemv import fused_gemv, max_rows
from vllm_arc.ops.moe.expert_gemv import as_shared_experts, expert_gemv
from vllm_arc.ops.weight_formats import INT4, INT8

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")

F16, BF16 = torch.float16, torch.bfloat16
EPSILON = 1e-5


def weight_of(form, n, k, dtype, zeros=False):
    """Returns a weight as the kernel takes it, and its exact values."""
    if form is None:
        return (random(n, k, dtype=dtype, scale=k**-0.5),) * 2
    stored = random_quantized(dtype, form, n, k, 128, zeros)
    return quantized_linear.pack(stored, dtype), reference.dequantize(stored)


def normed(hidden, norm):
    scale = (hidden.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt()
    return hidden * scale * (norm.weight.float() + norm.weight_offset)


def value_of(deferred, hidden, roundings=1):
    """Returns the norm that `deferred` stands for. It may round the exact one once, as a norm's own
    launch would."""
    norm = deferred.norm
    scale = norm.gain * (hidden.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt()
    assert_matches(deferred.scaled, normed(hidden, norm) / scale, roundings)
    return deferred.scaled.float() * scale


def produce(form, rows, width, dtype, norm, residual):
    """Returns a GEMV's deferred norm and its value, after checking the hidden states."""
    weight, exact = weight_of(form, width, 288, dtype)
    x, bias = random(rows, 288, dtype=dtype), random(width, dtype=dtype)
    out, _, deferred = fused_gemv(x, weight, bias, residual=residual, norm=norm)
    hidden = reference.linear(x, exact, bias) + residual.float()
    assert_matches(out, hidden)
    return deferred, value_of(deferred, hidden)


@pytest.mark.parametrize("rows", [1, 3, 13])
@pytest.mark.parametrize(
    ("producer", "consumer", "width"), [(INT4, INT4, 608), (None, INT4, 160), (INT4, None, 1056)]
)
def test_a_deferred_norm_and_a_side_projection(producer, consumer, width, rows, dtype):
    rows = min(rows, max_rows(weight_of(INT4, 64, 128, dtype)[0]))
    norm = NormWeights(random(width, dtype=dtype), EPSILON, weight_offset=rows % 2)
    # Each row has a scale of its own, so that a factor of the wrong row shows.
    residual = place(torch.randn(rows, width) * 3 * torch.arange(1, rows + 1)[:, None], dtype)
    deferred, x = produce(producer, rows, width, dtype, norm, residual)
    side = random(7, width, dtype=dtype)
    for n, activation in ((70, None), (128, "silu")):
        (weight, exact), bias = weight_of(consumer, n, width, dtype), random(n, dtype=dtype)
        result = fused_gemv(deferred, weight, bias, activation, side)
        expected = reference.linear(x, exact, bias)
        expected = reference.gated_activation(expected, activation) if activation else expected
        # A 16-bit GEMV sums the squares of the rounded hidden states.
        assert_matches(result.out, expected, roundings=4 if activation else 2)
        assert_matches(result.side, reference.linear(x, side), roundings=2)


@pytest.mark.parametrize("form", [None, INT4])
def test_a_side_projection_alone(form):
    (weight, exact), side = weight_of(form, 100, 1056, BF16), random(33, 1056, dtype=BF16)
    x = random(1, 3, 1056, dtype=BF16)
    out, side_out, deferred = fused_gemv(x, weight, side_weight=side)
    assert deferred is None
    assert_matches(out, reference.linear(x, exact))
    assert_matches(side_out, reference.linear(x, side))


@pytest.mark.parametrize(("largest", "typical"), [(50000, 30), (0.02, 0.01)])
def test_fp16_neither_overflows_nor_loses_small_values(largest, typical):
    """Real models have a few huge hidden values, and norm weights both large and small."""
    weights, residual = torch.rand(256) / 4, torch.randn(1, 256) * typical
    weights[5], residual[0, 5] = 20, largest
    norm, x = NormWeights(place(weights, F16), EPSILON), random(1, 64, dtype=F16)
    nothing = place(torch.zeros(256, 64), F16)
    deferred = fused_gemv(x, nothing, residual=place(residual, F16), norm=norm).norm
    weight = random(64, 256, dtype=F16, scale=0.1)
    weight[:, 5] = 0  # or it would hide the others' errors
    expected = reference.linear(normed(place(residual, F16).float(), norm), weight)
    assert_matches(fused_gemv(deferred, weight).out, expected, roundings=4)


def test_a_nan_stays_in_its_row():
    norm, residual = NormWeights(random(64, dtype=BF16), EPSILON), random(3, 64, dtype=BF16)
    residual[1, 9] = torch.nan
    weight, _ = weight_of(INT4, 64, 64, BF16)
    deferred = fused_gemv(random(3, 64, dtype=BF16), weight, residual=residual, norm=norm).norm
    assert fused_gemv(deferred, weight).out.isnan().sum(1).tolist() == [0, 64, 0]


@pytest.mark.parametrize(
    ("tokens", "width", "count", "gated"), [(1, 64, 1, True), (3, 128, 2, False), (2, 128, 0, True)]
)
def test_experts_between_norms_with_shared_experts(tokens, width, count, gated):
    """With a `count` of 0 the shared experts' output is given, and otherwise their weights."""
    layer = Layer(BF16, INT4, hidden=160, width=width, biased=count == 2)
    experts, (_, topk_ids, weights) = layer.assemble(), layer.inputs(tokens)
    before, after = (NormWeights(random(160, dtype=BF16, scale=0.25), EPSILON) for _ in range(2))
    deferred, x = produce(None, tokens, 160, BF16, before, random(tokens, 160, dtype=BF16))
    gate = random(tokens, 1, dtype=BF16) if gated else None
    if count:
        gate_up, exact_up = weight_of(INT4, 2 * count * width, 160, BF16, zeros=True)
        down, exact_down = weight_of(INT4, 160, count * width, BF16)
        shared = as_shared_experts(experts, gate_up, down)
        activated = reference.gated_activation(reference.linear(x, exact_up), "silu")
        addend = reference.linear(activated, exact_down)
    else:
        shared = addend = random(tokens, 160, dtype=BF16)
    expected = reference.expert_mlp(x, layer.exact, "silu", layer.biases, topk_ids, weights)
    expected += 0.5 * addend.float() * (gate.float().sigmoid() if gated else 1) + deferred.hidden
    out, result = expert_gemv(
        deferred, experts, topk_ids, weights, shared, 0.5, gate, deferred.hidden, after
    )
    assert_matches(out, expected, roundings=10)
    weight, exact = weight_of(INT4, 64, 160, BF16)
    expected = reference.linear(value_of(result, out.float(), roundings=2), exact)
    assert_matches(fused_gemv(result, weight).out, expected, roundings=2)


def test_shared_experts_of_another_format_or_width_are_not_folded():
    experts = Layer(BF16, INT4, hidden=160, width=64).assemble()
    for form, width in ((INT8, 64), (None, 64), (INT4, 96), (INT4, 128)):
        gate_up, down = weight_of(form, 2 * width, 160, BF16), weight_of(form, 160, width, BF16)
        assert as_shared_experts(experts, gate_up[0], down[0]) is None


def test_bad_arguments_are_named():
    x, weight = random(1, 64, dtype=BF16), random(8, 64, dtype=BF16)
    with pytest.raises(ValueError, match="1 to 16 rows of this weight, not 17"):
        fused_gemv(random(17, 64, dtype=BF16), weight)
    with pytest.raises(ValueError, match=r"side projection .* \[n, 64\]"):
        fused_gemv(x, weight, side_weight=random(4, 32, dtype=BF16))
    with pytest.raises(ValueError, match=r"residual of \[1, 64\] .* result of \[1, 8\]"):
        fused_gemv(x, weight, residual=x, norm=NormWeights(weight[:, 0], EPSILON))
