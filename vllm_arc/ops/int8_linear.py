"""x @ weight.T + bias with int8 weights and int8 activations (W8A8), summed exactly in int32."""

from dataclasses import dataclass

import torch

from vllm_arc import device
from vllm_arc.ops import plans, slabs
from vllm_arc.ops.activation import gated_activation
from vllm_arc.ops.linear import check_operands, output_width
from vllm_arc.ops.plans import SLAB_DEPTH
from vllm_arc.ops.tensors import packed_rows, suffix


@dataclass(frozen=True, slots=True)
class Int8Weight:
    """In the layout of the device and target that packed it."""

    dtype: torch.dtype  # of the activations, before they are quantized
    n: int
    k: int
    words: torch.Tensor
    scales: torch.Tensor  # float32 [n]
    input_scale: float | None  # None to scale each row of activations by its own peak

    def kernel_names(self) -> list[str]:
        kind = suffix(self.dtype)
        tiled = device.current().row_variants(f"gemv_w8a8_{kind}")
        return [f"quantize_rows_{kind}", *tiled, "repack_int8", f"rescale_int32_{kind}"]


def pack(
    values: torch.Tensor, scales: torch.Tensor, input_scale: float | None, dtype: torch.dtype
) -> Int8Weight:
    """From int8 values [n, k] and a scale for each output."""
    n, k = values.shape
    if k % 8 or scales.shape != (n,):
        raise ValueError(
            f"W8A8 needs a width that is a multiple of 8 and one scale per output, not a weight of "
            f"[{n}, {k}] with scales {list(scales.shape)}."
        )
    plain = slabs.padded(values, 0)
    words = slabs.empty_words(plain, 8)
    slabs.launch_per_slab("repack_int8", words, plain=plain, unpack=False)
    return Int8Weight(dtype, n, k, words, scales.float().contiguous(), input_scale)


def empty_codes(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Room for x [..., k] in int8, with k padded to whole slabs, and for each row's scale."""
    *outer, k = x.shape
    codes = x.new_empty((*outer, k + -k % SLAB_DEPTH), dtype=torch.int8)
    return codes, x.new_empty(outer, dtype=torch.float32)


def quantize_rows(x: torch.Tensor, fixed_scale: float | None) -> tuple[torch.Tensor, torch.Tensor]:
    on, k = device.current(), x.shape[-1]
    rows = x.numel() // k
    codes, scales = empty_codes(x)
    on.kernels[f"quantize_rows_{suffix(x.dtype)}"].launch(
        rows,
        plans.group_threads(on.card, on.manifest.subgroup_size, k // 8),
        out=codes,
        scales=scales,
        x=packed_rows(x),
        k=k,
        padded_k=codes.shape[-1],
        fixed_scale=fixed_scale or 0.0,
    )
    return codes, scales


def _by_library(
    out: torch.Tensor,
    codes: torch.Tensor,
    x_scales: torch.Tensor,
    weight: Int8Weight,
    bias: torch.Tensor | None,
) -> None:
    on, (rows, k) = device.current(), codes.shape
    for part in slabs.output_ranges(weight.n, k + 4 * rows):
        words = weight.words[slabs.tiles_of(part)]
        plain = codes.new_empty((len(words) * on.manifest.tile_columns, k))
        slabs.launch_per_slab("repack_int8", words, plain=plain, unpack=True)
        sums, n = on.int8_matmul(codes, plain), part.stop - part.start
        on.kernels[f"rescale_int32_{suffix(out.dtype)}"].launch(
            rows,
            plans.group_threads(on.card, on.manifest.subgroup_size, n),
            out=out[:, part],
            sums=sums,
            x_scales=x_scales,
            scales=weight.scales[part],
            bias=None if bias is None else bias[part],
            out_stride=weight.n,
            sums_stride=sums.stride(0),
            n=n,
        )


def int8_linear(
    x: torch.Tensor,
    weight: Int8Weight,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
) -> torch.Tensor:
    check_operands(x, weight.n, weight.k, bias)
    return multiply_codes(*quantize_rows(x, weight.input_scale), weight, bias, activation)


def multiply_codes(
    codes: torch.Tensor,
    x_scales: torch.Tensor,
    weight: Int8Weight,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
) -> torch.Tensor:
    """int8_linear() of activations that are quantized already."""
    on, rows, k = device.current(), x_scales.numel(), weight.words.shape[1] * SLAB_DEPTH
    check_operands(codes, weight.n, k, bias)
    if activation and not slabs.has_epilogue(on, rows, weight.n):
        return gated_activation(multiply_codes(codes, x_scales, weight, bias), activation)
    out = codes.new_empty(
        (*codes.shape[:-1], output_width(weight.n, activation)), dtype=weight.dtype
    )
    if rows > on.manifest.skinny_rows:
        _by_library(out.view(rows, -1), codes.view(rows, k), x_scales, weight, bias)
    elif rows:
        slabs.plan_gemv(on, f"gemv_w8a8_{suffix(weight.dtype)}", rows, weight.n, k, activation)(
            out=out,
            x=codes,
            packed=weight.words,
            x_scales=x_scales,
            scales=weight.scales,
            bias=bias,
        )
    return out
