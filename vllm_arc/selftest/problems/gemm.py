"""Self-test problems for linear layers in each weight format, LoRA and the int4 quantizer."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.ops import (
    gemm_geometry,
    int8_linear,
    linear,
    quantize,
    quantized_linear,
    reference,
    tiled_gemm,
)
from vllm_arc.ops.deferred_norm import NormWeights
from vllm_arc.ops.fused_gemv import fused_gemv, max_rows
from vllm_arc.ops.gather_columns import gather_columns
from vllm_arc.ops.lora import add_lora
from vllm_arc.ops.weight_formats import WeightFormat
from vllm_arc.selftest.problems.operands import Pairs, compare, randn, random_weight, to_device


def _gemm(ours: Any, packed: object, weight: Tensor, x: Tensor, effective_x: Tensor) -> Pairs:
    """Multiplies with and without a fused activation. `effective_x` is x after any quantization."""
    bias = randn(x.dtype, len(weight))
    expected = reference.linear(effective_x, weight, bias)
    yield ours(to_device(x), packed, to_device(bias)), expected
    yield (
        ours(to_device(x), packed, to_device(bias), "silu"),
        reference.gated_activation(expected, "silu"),
    )


def _fused(packed: Any, weight: Tensor, x: Tensor) -> Pairs:
    """Multiplies by a square weight on both sides of a deferred RMSNorm, with a side projection."""
    if len(x) > max_rows(packed):
        return
    residual, norm_weight, side = (
        randn(x.dtype, *s) for s in (x.shape, (len(weight),), weight.shape)
    )
    side = side[:40].contiguous()
    norm = NormWeights(to_device(norm_weight), 1e-5)
    out, _, deferred = fused_gemv(to_device(x), packed, residual=to_device(residual), norm=norm)
    hidden = reference.linear(x, weight) + residual
    yield out, hidden
    assert deferred
    out, side_out, _ = fused_gemv(deferred, packed, side_weight=to_device(side))
    normed = reference.rms_norm(hidden, norm_weight, 1e-5)
    assert side_out is not None
    yield out, reference.linear(normed, weight)
    yield side_out, reference.linear(normed, side)


def dense(dtype: torch.dtype, rows: int, k: int = 1096) -> Pairs:
    x, weight = randn(dtype, rows, k), randn(dtype, 68, k) / 32
    yield from _gemm(linear.linear, to_device(weight), weight, x, x)
    square = randn(dtype, 264, 264) / 16
    yield from _fused(to_device(square), square, randn(dtype, rows, 264))


def quantized(
    dtype: torch.dtype, weight_format: WeightFormat, group_size: int, rows: int, k: int = 384
) -> Pairs:
    weight = random_weight(dtype, weight_format, group_size, 128, k)
    packed, x = quantized_linear.pack(to_device(weight), dtype), randn(dtype, rows, k)
    yield from _gemm(quantized_linear.quantized_linear, packed, reference.dequantize(weight), x, x)
    if rows >= current_device().manifest.dequantized_rows:  # that kernel serves embeddings too
        ids = torch.tensor([127, 0, 21])
        yield quantized_linear.look_up(to_device(ids), packed), reference.dequantize(weight)[ids]
    square = random_weight(dtype, weight_format, group_size, 128, 128)
    packed = quantized_linear.pack(to_device(square), dtype)
    yield from _fused(packed, reference.dequantize(square), randn(dtype, rows, 128))


def tiled(dtype: torch.dtype, weight_format: WeightFormat, group_size: int, name: str) -> Pairs:
    """Runs one instance of the tiled GEMM at each height that it has a loop for. Every other height
    also splits K among work-groups, and all take as many teams as fit."""
    device, (n, k) = current_device(), (128, 384)
    kernel, weight = device.kernels[name], random_weight(dtype, weight_format, group_size, n, k)
    constants, columns = kernel.constants, device.manifest.tile_columns
    packed, values = quantized_linear.pack(to_device(weight), dtype), reference.dequantize(weight)

    def multiply(
        splits: int, x: Tensor, packed: Any, bias: Tensor, activation: str | None = None
    ) -> Tensor:
        shape = len(x), n, k, 1, splits, constants["teams"]
        grid = gemm_geometry.tiled_grid(device.card, constants, columns, *shape)
        out = x.new_empty((len(x), linear.output_width(n, activation)))
        tiled_gemm.bind(device, kernel, grid, dtype, len(x), n, k, activation)(
            out=out, x=x, bias=bias, **packed.operands
        )
        return out

    for index, rows in enumerate(range(constants["rows"], 0, -constants["row_step"])):
        x = randn(dtype, rows - 1, k)
        yield from _gemm(partial(multiply, 1 + index % 2), packed, values, x, x)


def w8a8(dtype: torch.dtype, rows: int, k: int = 392) -> Pairs:
    values, scales = torch.randint(-128, 128, (128, k), dtype=torch.int8), torch.rand(128) / 1e3
    packed, x = (
        int8_linear.pack(to_device(values), to_device(scales), None, dtype),
        randn(dtype, rows, k),
    )
    x[:, 0] = 127 / 16  # an exact scale, so that both sides round alike
    yield from _gemm(
        int8_linear.int8_linear,
        packed,
        values * scales[:, None],
        x,
        reference.quantize_rows(x, None),
    )


def int4_search(dtype: torch.dtype) -> Pairs:
    """Checks that weights which int4 holds exactly survive quantization."""
    levels = torch.randint(-8, 8, (16, 256))
    levels[:, ::128] = -8
    weight = (levels / 64).to(dtype)
    found = quantize.sym_int4(to_device(weight))
    yield (
        reference.dequantize(replace(found, codes=found.codes.cpu(), scales=found.scales.cpu())),
        weight.float(),
    )


def act_order(dtype: torch.dtype) -> Pairs:
    order = torch.randint(-1, 40, (290,), dtype=torch.int32)
    yield from compare(gather_columns, reference.gather_columns, randn(dtype, 3, 40), order)


def lora(dtype: torch.dtype) -> Pairs:
    y, x, a, b = (
        randn(dtype, *shape) for shape in ((3, 1100), (3, 200), (2, 8, 200), (2, 1100, 8))
    )
    lora_indices = torch.tensor([1, -1, 0])
    add_lora(ours := to_device(y), *map(to_device, (x, a, b, lora_indices)))
    yield ours, reference.add_lora(y, x, a, b, lora_indices)
