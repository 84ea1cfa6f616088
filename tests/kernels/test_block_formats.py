"""GGUF's types and NVFP4. The `gguf` package says what a file's blocks stand for."""

import gguf
import pytest
import torch

from tests.support.memory import assert_matches, place, random
from vllm_arc.ops import gguf_blocks, reference
from vllm_arc.ops.quantized_linear import dequantize, look_up, pack, quantized_linear
from vllm_arc.ops.weight_formats import NVFP4, QuantizedWeight

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")

F16, BF16 = torch.float16, torch.bfloat16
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


@pytest.mark.parametrize("kind", TYPES)
def test_the_plain_form_has_the_values_of_the_file(kind, monkeypatch):
    monkeypatch.setattr(gguf_blocks, "_VALUES_IN_A_PIECE", 1024)
    weight, values = weight_and_values(kind, 5, 512)
    assert torch.equal(reference.dequantize(weight), values)


@pytest.mark.parametrize("kind", TYPES)
def test_dequantize_and_look_up_are_exact(kind, dtype):
    weight, values = weight_and_values(kind, 83, 352)
    packed, values = pack(weight, dtype), values.to(dtype)
    assert torch.equal(dequantize(packed), values)
    assert torch.equal(dequantize(packed, slice(64, 80)), values[64:80])
    ids = place([[82, 0, 17], [17, 47, 8]], torch.int32)
    assert torch.equal(look_up(ids, packed), values[ids])


@pytest.mark.parametrize("rows", [1, 3, 13, 40])
@pytest.mark.parametrize("kind", TYPES)
def test_products(kind, rows, dtype, each_device):
    weight, values = weight_and_values(kind, 37, 608)
    x, bias = random(rows, values.shape[1], dtype=dtype), random(37, dtype=dtype)
    if rows > each_device.manifest.skinny_rows or rows in each_device.manifest.tiled_rows:
        values = values.to(dtype)
    actual = quantized_linear(x, pack(weight, dtype), bias)
    assert_matches(actual, reference.linear(x, values, bias))
