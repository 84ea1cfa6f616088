"""Linear layers with quantized weights and 16-bit activations.

For a few rows the GEMV dequantizes the weights in registers, and for up to several hundred the
tiled GEMM does. For more, one part of the weight at a time is dequantized for torch's library, so
scratch memory does not grow with the layer.
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from vllm_arc.device import current_device
from vllm_arc.ops import block_scales, choices, packed_gemm, tiled_gemm
from vllm_arc.ops.activation import gated_activation
from vllm_arc.ops.choices import LIBRARY, Choice
from vllm_arc.ops.kernel_lookup import instance_name, row_family
from vllm_arc.ops.launch_geometry import K_TILE_SIZE, ceil_div
from vllm_arc.ops.linear import check_operands, output_width
from vllm_arc.ops.tensors import packed_rows
from vllm_arc.ops.weight_formats import QuantizedWeight, WeightFormat


@dataclass(frozen=True, slots=True)
class PackedWeight:
    """A quantized weight [n, k], in the layout of the target that packed it."""

    format: WeightFormat
    dtype: torch.dtype  # of the activations
    n: int
    k: int
    group_size: int
    family: str  # the GEMV kernels' row_family in the manifest
    words: torch.Tensor  # int32 [tiles, K tiles, words per K tile]
    scales: torch.Tensor  # [tiles, groups or scale words, tile columns]
    zeros: torch.Tensor | None  # uint8 zero points, in the shape of the scales

    @property
    def operands(self) -> dict[str, object]:
        """The arguments with which a kernel reads it."""
        coding = self.format.scale_coding
        return {
            "packed": self.words,
            "scales": self.scales,
            "zeros": self.zeros,
            "scale_coding": coding,
        }

    @property
    def dequantizer(self) -> str:
        """The name of the kernel that dequantize() and look_up() launch."""
        return instance_name("dequantize", self.dtype, format=self.format.kernels)

    @property
    def tiled_family(self) -> str:
        return row_family("tiled", self.dtype, format=self.format.kernels, group=self.group_size)

    def kernel_names(self) -> list[str]:
        device = current_device()
        tiled = tiled_gemm.kernel_names(device, self.tiled_family, self.dtype)
        return [*device.row_variants(self.family), *tiled, self.dequantizer]


def pack(weight: QuantizedWeight, dtype: torch.dtype) -> PackedWeight:
    """Packs a weight that is on the current device, for activations of `dtype`."""
    weight_format, size = weight.format, weight.kernel_group_size
    n, k = weight.codes.shape
    codes = packed_gemm.padded(weight.codes, weight_format.zero_code)
    words = packed_gemm.empty_words(codes, weight_format.bits)

    def tiled(per_channel: torch.Tensor) -> torch.Tensor:
        full = pad(per_channel, (0, 0, 0, len(codes) - n))
        return full.reshape(len(words), -1, full.shape[1]).transpose(1, 2).contiguous()

    def repeated(per_group: torch.Tensor) -> torch.Tensor:
        starts = torch.arange(ceil_div(k, size), device=codes.device) * size
        return pad(
            per_group[:, starts // weight.group_size], (0, codes.shape[1] // size - len(starts))
        )

    zeros = weight.zeros
    if zeros is not None and bool((zeros == weight_format.zero_code).all()):
        zeros = None
    if zeros is not None and k % size:
        # The rest of a short last group must hold the zero point, to count for nothing.
        codes[:n, k:] = zeros[:, -1:]
    if weight_format.coding:
        layout = {"bits": weight_format.bits, "for_table": int(weight_format.kernels == "iq4_xs")}
        packed_gemm.launch_per_k_tile("pack_blocks", words, codes=codes, **layout)
        scales = block_scales.words_of(weight)
    else:
        name = instance_name("pack", bits=weight_format.bits)
        packed_gemm.launch_per_k_tile(name, words, codes=codes)
        scales = repeated(weight.scales.to(weight_format.scale_dtype or dtype))
    return PackedWeight(
        weight_format,
        dtype,
        n,
        k,
        size,
        row_family("gemv", dtype, format=weight_format.kernels, group=size),
        words,
        tiled(scales),
        None if zeros is None else tiled(repeated(zeros)),
    )


def _dequantize(weight: PackedWeight, tiles: slice, ids: torch.Tensor | None) -> torch.Tensor:
    words, scales = weight.words[tiles], weight.scales[tiles]
    rows = len(words) * scales.shape[2] if ids is None else len(ids)
    out = words.new_empty((rows, words.shape[1] * K_TILE_SIZE), dtype=weight.dtype)
    packed_gemm.launch_per_k_tile(
        weight.dequantizer,
        words,
        None if ids is None else rows,
        out=out,
        scales=scales,
        zeros=None if weight.zeros is None else weight.zeros[tiles],
        ids=ids,
        last_id=weight.n - 1,
        group_shift=weight.group_size.bit_length() - 1,
        scale_coding=weight.format.scale_coding,
    )
    return out[:, : weight.k]


def dequantize(weight: PackedWeight, outputs: slice | None = None) -> torch.Tensor:
    """Returns the weight's rows `outputs` in 16 bits. They must start at a multiple of 64."""
    outputs = outputs or slice(0, weight.n)
    return _dequantize(weight, packed_gemm.tiles_of(outputs), None)[: outputs.stop - outputs.start]


def look_up(ids: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    """Returns the weight's rows `ids` [...] as a contiguous [..., k], as an embedding does. An id
    outside the weight gives its last row."""
    rows = _dequantize(weight, slice(None), ids.reshape(-1).int().contiguous())
    return rows.contiguous().view(*ids.shape, weight.k)


@choices.tunable
def quantized_linear(
    x: torch.Tensor,
    weight: PackedWeight,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns x @ weight.T + bias for x [..., k].

    Without an activation it can write to `out`, which is some columns of a contiguous tensor.
    """
    n, k = weight.n, weight.k
    check_operands(x, n, k, bias)
    problem = "linear", weight.family, x.numel() // k, n, k
    choice = choices.look_up(current_device(), *problem, variant=activation)
    return _multiply(x, weight, bias, activation, choice, out)


def _multiply(
    x: torch.Tensor,
    weight: PackedWeight,
    bias: torch.Tensor | None,
    activation: str | None,
    choice: Choice | None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    device, n, k = current_device(), weight.n, weight.k
    rows = x.numel() // k
    tiled, on_library = rows in device.manifest.tiled_rows, rows >= device.manifest.dequantized_rows
    if choice:
        tiled, on_library = choices.op_of(device, choice) == "tiled", choice.kernel == LIBRARY
    if activation and (
        on_library or not (n % 32 == 0 if tiled else packed_gemm.has_epilogue(device, rows, n))
    ):
        return gated_activation(_multiply(x, weight, bias, None, choice), activation)
    if out is None:
        out, gap = x.new_empty((*x.shape[:-1], output_width(n, activation))), {}
    elif tiled:  # which writes only whole rows
        return out.copy_(_multiply(x, weight, bias, None, choice))
    else:
        gap = {"out_gap": packed_gemm.row_gap(out)}
    if on_library:
        x, flat = x.reshape(rows, k), out.view(rows, n)
        for part in packed_gemm.output_ranges(n, 2 * k):
            device.matmul(
                x, dequantize(weight, part), None if bias is None else bias[part], flat[:, part]
            )
    elif rows:
        if extra := -k % 32:
            x = pad(x, (0, extra))
        problem = rows, n, k + extra, activation, choice
        launch = (
            tiled_gemm.plan(device, weight.tiled_family, weight.dtype, *problem)
            if tiled
            else packed_gemm.plan_gemv(device, weight.family, *problem)
        )
        launch(out=out, x=packed_rows(x), bias=bias, **weight.operands, **gap)
    return out
