import pytest
import torch

from tests.support.memory import assert_matches, place, random
from vllm_arc.ops import quantize, quantized_linear, reference
from vllm_arc.ops.linear import linear
from vllm_arc.ops.quantized_linear import dequantize, pack

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")


def int4_weight(n, k, group_size, dtype):
    """The packed weight and its exact values. Scales differ widely, and in sign."""
    codes = place(torch.randint(16, (n, k), dtype=torch.uint8))
    scales = place(torch.randn(n, -(-k // group_size)).mul(2).sinh() / 500, dtype)
    return pack(codes, scales, group_size), reference.dequantize_int4(codes, scales, group_size)


@pytest.mark.parametrize("rows", [1, 2, 4, 7])
@pytest.mark.parametrize(("n", "k"), [(5, 8), (67, 576), (130, 896), (16, 4104)])
def test_dense(rows, n, k, dtype):
    x, bias = random(rows, k, dtype=dtype), random(n, dtype=dtype)
    weight = random(n, k + 8, dtype=dtype)[:, :k]
    assert_matches(linear(x, weight, bias), reference.linear(x, weight, bias))


def test_dense_with_many_rows_or_an_odd_width(dtype):
    for rows, k in ((40, 64), (1, 63)):
        x, weight = random(1, rows, k, dtype=dtype), random(9, k, dtype=dtype)
        assert_matches(linear(x, weight), reference.linear(x, weight))


@pytest.mark.parametrize("rows", [1, 3, 8, 9, 21])
@pytest.mark.parametrize(
    ("n", "k", "group_size"), [(70, 576, 64), (33, 896, 128), (64, 96, 32), (7, 200, 32)]
)
def test_int4(rows, n, k, group_size, dtype):
    packed, weight = int4_weight(n, k, group_size, dtype)
    x, bias = random(rows, k, dtype=dtype), random(n, dtype=dtype)
    actual = quantized_linear.quantized_linear(x, packed, bias)
    assert_matches(actual, reference.linear(x, weight, bias))


def test_int4_split_over_a_long_row_repeats_exactly(dtype):
    packed, weight = int4_weight(40, 14336, 128, dtype)
    # A common offset is the hard case for taking the codes' zero point out afterwards.
    x = random(1, 1, 14344, dtype=dtype)[..., 8:].add_(3)
    first, second = (quantized_linear.quantized_linear(x, packed) for _ in range(2))
    assert_matches(first, reference.linear(x, weight))
    assert torch.equal(first, second)


@pytest.mark.parametrize("group_size", quantize.GROUP_SIZES)
def test_dequantize_is_exact(group_size, dtype):
    packed, weight = int4_weight(150, 416, group_size, dtype)
    assert torch.equal(dequantize(packed), weight.to(dtype))
    assert torch.equal(dequantize(packed, 64, 140), weight[64:140].to(dtype))


def test_int4_with_many_rows_goes_slab_by_slab(dtype, monkeypatch):
    monkeypatch.setattr(quantized_linear, "SCRATCH_BYTES", 64 * 2 * 160)
    packed, weight = int4_weight(150, 160, 32, dtype)
    x, bias = random(300, 160, dtype=dtype), random(150, dtype=dtype)
    actual = quantized_linear.quantized_linear(x, packed, bias)
    assert_matches(actual, reference.linear(x, weight.to(dtype), bias))


@pytest.mark.parametrize("rows", [1, 4])
def test_bf16_values_beyond_the_range_of_fp16(rows):
    packed, weight = int4_weight(32, 256, 128, torch.bfloat16)
    x = random(rows, 256, dtype=torch.bfloat16, scale=1e5)
    assert_matches(quantized_linear.quantized_linear(x, packed), reference.linear(x, weight))
    dense = weight.bfloat16()
    assert_matches(linear(x, dense), reference.linear(x, dense))


def test_nan_stays_in_its_row(dtype):
    packed, _ = int4_weight(20, 576, 64, dtype)
    x = random(3, 576, dtype=dtype)
    x[1, 0] = torch.nan
    actual = quantized_linear.quantized_linear(x, packed)
    assert actual.isnan().any(-1).tolist() == [False, True, False]


@pytest.mark.parametrize(("k", "group_size"), [(4096, 128), (576, 64), (896, 128), (100, 32)])
def test_sym_int4_keeps_weights_close(k, group_size, dtype):
    assert quantize.group_size_for(k) == group_size
    weight = random(16, k, dtype=dtype, scale=0.05)
    weight[3] = 0
    restored = reference.dequantize_int4(*quantize.sym_int4(weight, group_size), group_size)
    assert (restored - weight).norm() < 0.11 * weight.float().norm()
    assert not restored[3].any()


def test_bad_arguments_are_named():
    packed, weight = int4_weight(8, 64, 64, torch.float16)
    x = random(1, 32, dtype=torch.float16)
    with pytest.raises(ValueError, match=r"\[8, 64\] does not fit x \[1, 32\]"):
        quantized_linear.quantized_linear(x, packed)
    with pytest.raises(TypeError, match=r"'weight' must be torch\.float16"):
        linear(x, weight[:, :32].bfloat16())
    with pytest.raises(ValueError, match="groups of 16"):
        pack(x.byte(), x, 16)
