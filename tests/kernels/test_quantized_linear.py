from dataclasses import replace

import pytest
import torch

from tests.support.memory import assert_matches, place, random
from vllm_arc.ops import int8_linear, packed_gemm, quantize, reference
from vllm_arc.ops.quantized_linear import dequantize, pack, quantized_linear
from vllm_arc.ops.weight_formats import FP8, INT4, INT8, MXFP4, QuantizedWeight

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")

F16, BF16 = torch.float16, torch.bfloat16
# Format, n, k, group size, zero points. Several widths end within a K tile, or within a group.
WEIGHTS = {
    "int4-g128": (INT4, 33, 896, 128, False),
    "int4-g64-zeros": (INT4, 70, 576, 64, True),
    "int4-g32": (INT4, 7, 200, 32, False),
    "int4-channel-zeros": (INT4, 64, 208, 208, True),
    "int8-g256": (INT8, 20, 512, 256, False),
    "int8-g64": (INT8, 17, 192, 64, False),
    "int8-g32-zeros": (INT8, 40, 160, 32, True),
    "fp8-g128": (FP8, 50, 576, 128, False),
    "fp8-channel": (FP8, 96, 96, 96, False),
    "mxfp4": (MXFP4, 35, 352, 32, False),
}


def random_quantized(dtype, form, n, k, group_size, with_zeros=False):
    """Every code occurs, and scales differ widely."""
    shape = (n, -(-k // group_size))
    codes = torch.randint(1 << form.bits, (n, k), dtype=torch.uint8)
    scales = torch.randn(shape).mul(2).sinh() / (500 if form.bits == 4 else 8000)
    if form == FP8:
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    if form == MXFP4:
        scales = torch.randint(115, 126, shape)
    zeros = torch.randint(1 << form.bits, shape, dtype=torch.uint8) if with_zeros else None
    scales = place(scales, form.scale_dtype or dtype)
    return QuantizedWeight(form, place(codes), scales, group_size, place(zeros))


def random_weight(dtype, *layout, **options):
    """The packed weight and its exact values."""
    weight = random_quantized(dtype, *layout, **options)
    return pack(weight, dtype), reference.dequantize(weight)


def check_gemm(kind, rows, dtype):
    packed, weight = random_weight(dtype, *WEIGHTS[kind])
    x, bias = random(rows, packed.k, dtype=dtype), random(packed.n, dtype=dtype)
    assert_matches(quantized_linear(x, packed, bias), reference.linear(x, weight, bias))


@pytest.mark.parametrize("kind", WEIGHTS)
def test_one_row(kind, dtype):
    check_gemm(kind, 1, dtype)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_few_rows(kind, dtype):
    for rows in (3, 8):
        check_gemm(kind, rows, dtype)


@pytest.mark.parametrize("rows", [9, 16, 17, 25, 33, 70])
@pytest.mark.parametrize(("kind", "dtype"), [("int4-g64-zeros", BF16), ("fp8-g128", F16)])
def test_every_height(kind, rows, dtype, each_device, monkeypatch):
    monkeypatch.setattr(each_device, "manifest", replace(each_device.manifest, tiled_rows=range(0)))
    check_gemm(kind, min(rows, each_device.manifest.skinny_rows), dtype)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_dequantize_is_exact(kind, dtype):
    form, _, *rest = WEIGHTS[kind]
    packed, weight = random_weight(dtype, form, 150, *rest)
    assert torch.equal(dequantize(packed), weight.to(dtype))
    assert torch.equal(dequantize(packed, slice(64, 140)), weight[64:140].to(dtype))


@pytest.mark.parametrize("with_bias", [False, True])
def test_many_rows_go_part_by_part(with_bias, dtype, each_device, monkeypatch):
    monkeypatch.setattr(packed_gemm, "SCRATCH_BYTES", 64 * 2 * 160)
    assert len(list(packed_gemm.output_ranges(150, 2 * 160))) == 3
    packed, weight = random_weight(dtype, INT4, 150, 160, 32, True)
    rows = max(each_device.manifest.dequantized_rows // 2 + 1, 200)
    x, bias = random(2, rows, 160, dtype=dtype), random(150, dtype=dtype) if with_bias else None
    assert_matches(quantized_linear(x, packed, bias), reference.linear(x, weight.to(dtype), bias))


@pytest.mark.parametrize("form", [INT4, INT8], ids=["int4", "int8"])
def test_a_long_row_split_many_ways_repeats_exactly(form, dtype):
    packed, weight = random_weight(dtype, form, 40, 14336, 128)
    # A common offset is the hard case for taking the codes' zero point out afterwards.
    x = random(1, 1, 14344, dtype=dtype)[..., 8:].add_(3)
    first, second = (quantized_linear(x, packed) for _ in range(2))
    assert_matches(first, reference.linear(x, weight))
    assert torch.equal(first, second)


@pytest.mark.parametrize("kind", ["int4-g128", "int8-g256", "fp8-g128", "mxfp4"])
def test_bf16_values_beyond_the_range_of_fp16(kind):
    packed, weight = random_weight(BF16, *WEIGHTS[kind])
    x = random(4, packed.k, dtype=BF16, scale=1e5)
    assert_matches(quantized_linear(x, packed), reference.linear(x, weight))


def w8a8_weight(n, k, input_scale, dtype):
    values, scales = place(torch.randint(-128, 128, (n, k), dtype=torch.int8)), place(torch.rand(n))
    packed = int8_linear.pack(values, scales / 100, input_scale, dtype)
    return packed, values * scales[:, None] / 100


@pytest.mark.parametrize("rows", [1, 5, 12, 23, 400])
@pytest.mark.parametrize("input_scale", [None, 2.0**-6], ids=["dynamic", "static"])
def test_w8a8(rows, input_scale, dtype, monkeypatch):
    monkeypatch.setattr(packed_gemm, "SCRATCH_BYTES", 1)
    packed, weight = w8a8_weight(70, 1160, input_scale, dtype)
    x, bias = random(rows, 1160, dtype=dtype), random(70, dtype=dtype)
    # A peak that gives an exact scale, so that no value is rounded differently by a hair.
    x[:, 7] = 127 / 16 * 2.0 ** -torch.randint(-2, 1, (rows,), device=x.device).float()
    x[rows // 2 + 1 :: 3] = 0
    expected = reference.linear(reference.quantize_rows(x, input_scale), weight, bias)
    assert_matches(int8_linear.int8_linear(x, packed, bias), expected)


def test_nan_stays_in_its_row(dtype):
    x = random(3, 576, dtype=dtype)
    x[1, 0] = torch.nan
    for actual in (
        quantized_linear(x, random_weight(dtype, *WEIGHTS["int4-g64-zeros"])[0]),
        int8_linear.int8_linear(x, w8a8_weight(9, 576, 0.1, dtype)[0]),
    ):
        assert actual.isnan().all(-1).tolist() == actual.isnan().any(-1).tolist() == [0, 1, 0]


@pytest.mark.slow_if_simulated
@pytest.mark.parametrize(("k", "group_size"), [(4096, 128), (576, 64), (896, 128), (100, 32)])
def test_sym_int4_is_close_to_the_best_scale(k, group_size, dtype):
    weight = random(16, k, dtype=dtype, scale=0.05)
    weight[3] = 0
    searched = quantize.sym_int4(weight)
    assert searched.group_size == group_size and not reference.dequantize(searched)[3].any()

    def error(quantized):
        return float((reference.dequantize(quantized) - weight).square().mul(weight.abs()).sum())

    assert error(searched) < 0.95 * error(reference.round_to_int4(weight, group_size))
    groups = torch.nn.functional.pad(weight.float(), (0, -k % group_size)).view(-1, 1, group_size)
    scales = torch.linspace(-0.04, 0.04, 1000, device=weight.device)[:, None]
    errors = ((groups / scales).round().clamp(-8, 7) * scales - groups).square()
    errors = (errors * groups.abs()).sum(-1)
    assert error(searched) < 1.04 * float(errors.amin(-1).sum())


def test_sym_int4_chooses_the_same_scales_on_every_device(dtype):
    """Weights that come from bf16 often lie just halfway between two codes."""
    weight = random(256, 1024, dtype=BF16, scale=0.05).to(dtype)
    groups = weight.cpu().float().view(-1, 1, 128)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    levels = -(6.5 + 0.25 * torch.arange(16))[:, None]
    codes = (groups * (levels / high.where(high > -low, low))).clamp(-8, 7).round()
    along, squares = ((groups.abs() * codes * x).double().sum(-1) for x in (groups, codes))
    expected = (along / squares).gather(1, (along**2 / squares).argmax(1, keepdim=True)).to(dtype)
    # Sums in another order may still round a scale the other way.
    assert (quantize.sym_int4(weight).scales.cpu().flatten() != expected.flatten()).sum() <= 3


@pytest.mark.parametrize(("scheme", "limit"), [("sym_int8", 0.008), ("fp8", 0.03)])
def test_eight_bit_schemes_keep_weights_close(scheme, limit, dtype):
    weight = random(16, 600, dtype=dtype, scale=0.05)
    weight[3] = 0
    restored = reference.dequantize(quantize.SCHEMES[scheme](weight))
    assert (restored - weight).norm() < limit * weight.float().norm() and not restored[3].any()


def test_bad_weights_are_named():
    codes, scales = place(torch.zeros(8, 64, dtype=torch.uint8)), random(8, 4, dtype=F16)
    with pytest.raises(ValueError, match=r"Scales \[8, 4\] do not fit"):
        QuantizedWeight(INT4, codes, scales, 32)
    with pytest.raises(ValueError, match="groups of 16 are not served"):
        pack(QuantizedWeight(INT4, codes, scales, 16), F16)
