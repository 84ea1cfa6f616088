"""Kernels that do the work of several, against the references of those in turn."""

import pytest
import torch

from tests.kernels.test_quantized_linear import random_weight, w8a8_weight
from tests.support.memory import assert_matches, place, random
from vllm_arc.ops import int8_linear, norm, reference
from vllm_arc.ops.activation import ACTIVATIONS
from vllm_arc.ops.linear import linear
from vllm_arc.ops.qk_norm_rope import QKNorm, RopeTables, qk_norm_rope_kv_write
from vllm_arc.ops.quantized_linear import quantized_linear
from vllm_arc.ops.rotary import rotary
from vllm_arc.ops.weight_formats import FP8, INT4

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")


@pytest.mark.parametrize(("head_size", "pairs"), [(64, 32), (80, 10), (256, 128)])
@pytest.mark.parametrize("offset", [None, 0.0, 1.0], ids=["unnormed", "plain", "gemma"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_qk_norm_rope_kv_write(head_size, pairs, offset, interleaved, dtype):
    q, k, v = random(7, 10, head_size, dtype=dtype).split([6, 2, 2], dim=1)
    angles = torch.rand(50, pairs) * 6.3
    tables = place(torch.cat([angles.cos(), angles.sin()], dim=1), dtype).chunk(2, dim=1)
    rope = RopeTables(*tables, interleaved)
    positions = None if head_size == 80 else place(torch.randint(50, (7,)))
    norms = None if offset is None else QKNorm(*random(2, head_size, dtype=dtype), 0.1, offset)
    # One row is padding by its slot, and one by having none.
    slots = place([47, 0, -1, 16, 15, 30])
    cache = random(3, 2, 16, 2 * head_size, dtype=dtype)
    before, expected_cache = cache.clone(), cache.float()
    queries, keys = reference.qk_norm_rope_kv_write(q, k, rope, positions, norms)
    reference.write_cache(expected_cache, keys, v.float(), slots)

    flat = (x.flatten(1) for x in (q, k, v))
    assert_matches(qk_norm_rope_kv_write(cache, *flat, slots, rope, positions, norms), queries)
    assert_matches(cache, expected_cache)
    assert torch.equal(cache[..., head_size:].float(), expected_cache[..., head_size:])
    assert (cache != before).any(-1).any(1).sum() == 5


def test_positions_along_three_axes_and_strided_query_heads(dtype):
    q, (k, v) = random(7, 6, 256, dtype=dtype)[..., :128], random(2, 7, 2, 128, dtype=dtype)
    by = RopeTables(
        *random(2, 50, 16, dtype=dtype), False, place(torch.randint(3, (16,)), torch.int32)
    )
    positions, cache = place(torch.randint(50, (3, 9)))[:, :7], random(1, 2, 16, 256, dtype=dtype)
    expected = reference.qk_norm_rope_kv_write(q, k, by, positions, None)
    queries = qk_norm_rope_kv_write(
        cache, q, k.flatten(1), v.flatten(1), place(range(7)), by, positions
    )
    separate = rotary(q, k, by.cos, by.sin, positions, False, by.axis_of_pair)
    for actual in (separate, (queries, cache[0, :, :7, :128].transpose(0, 1))):
        assert_matches(actual[0], expected[0])
        assert_matches(actual[1], expected[1])


def check_gated(multiply, weight, rows, activation, dtype, quantized=lambda x: x):
    n, k = weight.shape
    x, bias = random(rows, k, dtype=dtype), random(n, dtype=dtype)
    x[:, 7] = 127 / 16  # an exact int8 scale
    expected = reference.gated_activation(reference.linear(quantized(x), weight, bias), activation)
    # Where the activation is a launch of its own, gate and up are rounded first.
    assert_matches(multiply(x, bias, activation), expected, roundings=4)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("rows", "n", "k"),
    [(1, 2, 8), (1, 134, 4104), (3, 64, 600), pytest.param(20, 8, 64, id="by_matmul")],
)
def test_dense_with_an_activation(rows, n, k, activation, dtype):
    weight = random(n, k, dtype=dtype, scale=k**-0.5)
    check_gated(lambda x, *rest: linear(x, weight, *rest), weight, rows, activation, dtype)


@pytest.mark.parametrize(
    ("rows", "n", "k"), [(1, 192, 1152), (1, 64, 128), (3, 128, 640), (23, 64, 384), (1, 40, 128)]
)
def test_int4_with_an_activation(rows, n, k, each_device):
    packed, weight = random_weight(torch.float16, INT4, n, k, 64, with_zeros=True)
    if rows in each_device.manifest.tiled_rows:  # that kernel dequantizes to 16 bits
        weight = weight.half().float()
    check_gated(
        lambda x, *rest: quantized_linear(x, packed, *rest), weight, rows, "silu", torch.float16
    )


def test_fp8_with_an_activation(dtype):
    packed, weight = random_weight(dtype, FP8, 192, 384, 128)
    check_gated(lambda x, *rest: quantized_linear(x, packed, *rest), weight, 1, "gelu", dtype)


@pytest.mark.parametrize("rows", [1, 5, 130])
def test_w8a8_with_an_activation(rows, dtype):
    packed, weight = w8a8_weight(128, 264, None, dtype)

    def multiply(x, *rest):
        return int8_linear.int8_linear(x, packed, *rest)

    check_gated(multiply, weight, rows, "silu", dtype, lambda x: reference.quantize_rows(x, None))


@pytest.mark.parametrize("shape", [(1, 576), (1, 3, 8200)])
@pytest.mark.parametrize("fixed_scale", [None, 0.02])
def test_norm_to_int8_is_exactly_its_two_steps(shape, fixed_scale, dtype):
    x, residual = random(*shape, dtype=dtype), random(*shape, dtype=dtype)
    settings = random(shape[-1], dtype=dtype), 1e-5, 1.0
    normed, total = norm.add_rms_norm(x, residual, *settings)
    expected = (
        *int8_linear.quantize_rows(normed, fixed_scale),
        total,
        *int8_linear.quantize_rows(norm.rms_norm(x, *settings), fixed_scale),
    )
    actual = (
        *norm.rms_norm_to_int8(x, residual, *settings, fixed_scale),
        *norm.rms_norm_to_int8(x, None, *settings, fixed_scale),
    )
    assert all(torch.equal(a, b) for a, b in zip(actual, expected, strict=True))


def test_bad_arguments_are_named():
    x, cache = random(2, 128, dtype=torch.float16), random(1, 2, 16, 128, dtype=torch.float16)
    with pytest.raises(ValueError, match="do not fit a cache"):
        qk_norm_rope_kv_write(cache, x, x, x, place([0, 1]), RopeTables(x, x))
    with pytest.raises(ValueError, match="even width"):
        linear(x, random(3, 128, dtype=torch.float16), None, "silu")
