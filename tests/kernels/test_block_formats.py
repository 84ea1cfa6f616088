"""GGUF's types and NVFP4. The `gguf` package says what a file's blocks stand for."""

from dataclasses import replace
from itertools import product

import gguf
import pytest
import torch

from tests.support.memory import assert_matches, place, random
from vllm_arc.ops import gguf_blocks, reference
from vllm_arc.ops.moe import experts
from vllm_arc.ops.moe.expert_gemv import max_tokens
from vllm_arc.ops.moe.mlp import expert_mlp
from vllm_arc.ops.moe.routing import Routing
from vllm_arc.ops.quantized_linear import dequantize, look_up, pack, quantized_linear
from vllm_arc.ops.weight_formats import INT4, NVFP4, QuantizedWeight
from vllm_arc.quantization import shards, weights
from vllm_arc.selftest.problems.operands import random_weight

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")

DTYPES = F16, BF16 = torch.float16, torch.bfloat16
TYPES = (*gguf_blocks.TYPES, "NVFP4")
# Where each type's fp16 scales are in a block.
SCALE_OFFSETS = {"Q3_K": [108], "Q6_K": [208], "MXFP4": []}
SCALE_OFFSETS |= dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2))


def random_blocks(kind, n, k):
    """Every bit is random, but for the exponents of the scales. Some of those are subnormal."""
    size = gguf_blocks.TYPES[kind]
    blocks = torch.randint(256, (n * k // size.values, size.bytes), dtype=torch.uint8)
    for at in SCALE_OFFSETS.get(kind, [0]):
        scales = torch.randn(len(blocks), 1) * (1e-4 if size.values > 32 else 2e-3)
        blocks[:, at : at + 2] = scales.half().view(torch.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = torch.randint(115, 126, (len(blocks),))
    return blocks.view(n, -1)


def weight_and_values(kind, n, k):
    """Returns a weight of whole blocks and at least k columns, and its exact values."""
    if kind == "NVFP4":
        codes = torch.randint(16, (n, k), dtype=torch.uint8)
        scales = torch.randint(127, (n, k // 16), dtype=torch.uint8)
        overall = torch.rand(n, 1) / 1e4
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes.long() % 8]
        factors = scales.view(torch.float8_e4m3fn).float() * overall
        values = magnitudes.where(codes < 8, -magnitudes) * factors.repeat_interleave(16, 1)
        blocks = place(overall[..., None].expand(n, -(-k // 128), 1))
        weight = QuantizedWeight(NVFP4, place(codes), place(scales), 16, block_scales=blocks)
        return weight, place(values)
    data = random_blocks(kind, n, k + -k % gguf_blocks.TYPES[kind].values)
    values = gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind])
    return gguf_blocks.read(kind, place(data)), place(values)


def rounds_weights(device, rows):
    return rows > device.manifest.skinny_rows or rows in device.manifest.tiled_rows


def cases(*axes, anywhere=(), on_the_cpu=()):
    """Every combination. Each kernel takes seconds to build, so those not listed are slow."""
    marks = dict.fromkeys(on_the_cpu, pytest.mark.slow_if_simulated) | dict.fromkeys(anywhere, ())

    def name(case):
        return "-".join("by_matmul" if value == 600 else str(value) for value in case)

    return [
        pytest.param(*one, marks=marks.get(one, pytest.mark.slow), id=name(one))
        for one in product(*axes)
    ]


@pytest.mark.slow_if_simulated
@pytest.mark.parametrize("kind", TYPES)
def test_the_plain_form_has_the_values_of_the_file(kind, monkeypatch):
    monkeypatch.setattr(gguf_blocks, "_VALUES_IN_A_PIECE", 1024)
    weight, values = weight_and_values(kind, 5, 512)
    assert torch.equal(reference.dequantize(weight), values)


@pytest.mark.slow_if_simulated
@pytest.mark.parametrize("kind", gguf_blocks.TYPES)
def test_a_weight_takes_little_more_than_in_the_file(kind):
    data = random_blocks(kind, 64, 256)
    packed = pack(gguf_blocks.read(kind, place(data)), F16)
    size = packed.words.nbytes + packed.scales.nbytes
    assert packed.zeros is None and 8 * size == 64 * 256 * packed.format.stored_bits
    assert size <= 1.06 * data.nbytes


@pytest.mark.parametrize(("kind", "dtype"), cases(TYPES, DTYPES, on_the_cpu=product(TYPES, [BF16])))
def test_dequantize_and_look_up_are_exact(kind, dtype):
    weight, values = weight_and_values(kind, 83, 352)
    packed, values = pack(weight, dtype), values.to(dtype)
    assert torch.equal(dequantize(packed), values)
    assert torch.equal(dequantize(packed, slice(64, 80)), values[64:80])
    ids = place([[82, 0, 17], [17, 47, 8]], torch.int32)
    assert torch.equal(look_up(ids, packed), values[ids])


def test_a_look_up_stays_inside_the_weight():
    weight = random_weight(BF16, INT4, 32, 20, 160)
    packed, values = pack(weight.map(place), BF16), place(reference.dequantize(weight), BF16)
    assert torch.equal(look_up(place([3, 20, -1, 2**30]), packed), values[[3, 19, 19, 19]])
    assert look_up(place([], torch.int32), packed).shape == (0, 160)


@pytest.mark.parametrize(
    ("kind", "rows", "dtype"),
    cases(
        TYPES,
        (1, 3, 13, 40),
        DTYPES,
        anywhere=[("Q4_K", 1, BF16), ("IQ4_XS", 1, BF16), ("Q6_K", 40, BF16)],
        on_the_cpu=product(TYPES, [1], [BF16]),
    ),
)
def test_products(kind, rows, dtype, each_device):
    weight, values = weight_and_values(kind, 37, 608)
    x, bias = random(rows, values.shape[1], dtype=dtype), random(37, dtype=dtype)
    values = values.to(dtype) if rounds_weights(each_device, rows) else values
    actual = quantized_linear(x, pack(weight, dtype), bias)
    assert_matches(actual, reference.linear(x, values, bias))


@pytest.mark.slow_if_simulated
@pytest.mark.parametrize("kind", TYPES)
def test_a_ranks_columns(kind):
    """The cut starts and ends inside a super-block, and for most types inside a K tile."""
    weight, values = weight_and_values(kind, 20, 768)
    start = shards.first_column(weight, 432)
    assert start == (384 if weight.block_scales is not None else 416)
    part = shards.columns(shards.rows(weight, slice(3, 14)), start, 592)
    x = random(1, 592 - start, dtype=BF16)
    expected = reference.linear(x, values[3:14, start:592])
    assert_matches(quantized_linear(x, pack(part, BF16)), expected)

    chosen = torch.arange(768).view(6, 128)[[4, 1, 0, 5, 3, 2]].flatten()
    moved = shards.gather_columns(weight, chosen)
    assert torch.equal(reference.dequantize(moved), values[:, chosen])
    with pytest.raises(ValueError, match="can only be moved in runs of"):
        shards.gather_columns(weight, chosen.roll(16))


@pytest.mark.parametrize(("rows",), cases((1, 3, 40, 600), on_the_cpu=[(1,), (3,), (600,)]))
def test_the_parts_of_a_fused_layer_may_differ_in_type(rows, each_device):
    sizes = ("Q4_K", 40), ("Q4_K", 8), ("Q4_0", 24), ("Q4_1", 16)
    parts, values = zip(*(weight_and_values(kind, n, 256) for kind, n in sizes), strict=True)
    packed, values = weights.pack_parts(parts, BF16), torch.cat(values)
    assert [(one.label, one.n) for one in packed] == [("q4_k", 48), ("q4_0", 24), ("q4_1", 16)]
    x, bias = random(rows, 1, 256, dtype=BF16), random(88, dtype=BF16)
    values = values.to(BF16) if rounds_weights(each_device, rows) else values
    # torch's library may round its product before it adds the bias.
    roundings = 1 if rows < each_device.manifest.dequantized_rows else 3
    assert_matches(weights.multiply(x, packed, bias), reference.linear(x, values, bias), roundings)


@pytest.mark.parametrize(
    ("kinds", "tokens", "dtype"),
    cases(
        ("Q4_K Q4_0 Q4_1", "Q4_K Q4_K Q6_K", "IQ4_XS Q3_K Q5_K", "NVFP4 NVFP4 Q8_0"),
        (1, 20),
        DTYPES,
        on_the_cpu=[("Q4_K Q4_0 Q4_1", 1, BF16), ("Q4_K Q4_0 Q4_1", 20, BF16)],
    ),
)
def test_an_experts_projections_may_differ_in_type(kinds, tokens, dtype):
    stored = [[weight_and_values(kind, 256, 256) for kind in kinds.split()] for _ in range(4)]
    biases = [random(4, 256, dtype=dtype) for _ in range(3)]
    packed = [[experts.pack(weight, dtype) for weight, _ in three] for three in stored]
    layer = experts.assemble(packed, "silu", biases)
    values_dtype = dtype if tokens > max_tokens(layer, 2) else torch.float32
    values = [[exact.to(values_dtype) for _, exact in three] for three in stored]
    x = random(tokens, 256, dtype=dtype, scale=0.25)
    chosen = [place(one) for one in reference.route(torch.randn(tokens, 4), Routing(4, 2))]
    expected = reference.expert_mlp(x, values, "silu", biases, *chosen)
    # The first projections and their activation are rounded, and so is each expert's result.
    assert_matches(expert_mlp(x, layer, *chosen), expected, roundings=10)


@pytest.mark.slow_if_simulated
def test_bad_weights_are_named():
    with pytest.raises(ValueError, match=r"rows of whole 144-byte blocks, not torch.uint8 .2, 150"):
        gguf_blocks.read("Q4_K", torch.zeros(2, 150, dtype=torch.uint8))
    weight, _ = weight_and_values("Q4_K", 2, 256)
    for change in ({"mins": None}, {"block_scales": weight.block_scales[:, :1]}):
        with pytest.raises(
            ValueError, match=r"minimums, no zero points, and block scales of .2, 2, 2"
        ):
            replace(weight, **change)
    with pytest.raises(ValueError, match="scales are not all finite"):
        weights.pack_parts([replace(weight, block_scales=weight.block_scales * torch.inf)], F16)
