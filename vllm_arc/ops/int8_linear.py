"""Linear layers with int8 weights and int8 activations (W8A8), accumulated exactly in int32."""

from dataclasses import dataclass

import torch

from vllm_arc.device import current_device
from vllm_arc.ops import choices, launch_geometry, packed_gemm
from vllm_arc.ops.activation import gated_activation
from vllm_arc.ops.kernel_lookup import instance_name, row_family
from vllm_arc.ops.launch_geometry import K_TILE_SIZE
from vllm_arc.ops.linear import check_operands, output_width
from vllm_arc.ops.tensors import packed_rows


@dataclass(frozen=True, slots=True)
class Int8Weight:
    """A W8A8 weight [n, k], in the layout of the target that packed it."""

    dtype: torch.dtype  # of the activations, before they are quantized
    n: int
    k: int
    words: torch.Tensor  # int32 [tiles, K tiles, words per K tile]
    scales: torch.Tensor  # float32 [n]
    input_scale: float | None  # None to scale each row of activations by its own largest magnitude

    def kernel_names(self) -> list[str]:
        return [
            instance_name("quantize_rows", self.dtype),
            *current_device().row_variants(row_family("gemv_w8a8", self.dtype)),
            "repack_int8",
            instance_name("rescale_int32", self.dtype),
        ]


def pack(
    values: torch.Tensor, scales: torch.Tensor, input_scale: float | None, dtype: torch.dtype
) -> Int8Weight:
    """Packs int8 values [n, k] and their scales [n] for activations of `dtype`."""
    n, k = values.shape
    if k % 8 or scales.shape != (n,):
        raise ValueError(
            f"W8A8 needs a width that is a multiple of 8 and one scale per output, not a weight of "
            f"[{n}, {k}] with scales {list(scales.shape)}."
        )
    plain = packed_gemm.padded(values, 0)
    words = packed_gemm.empty_words(plain, 8)
    packed_gemm.launch_per_k_tile("repack_int8", words, plain=plain, unpack=False)
    return Int8Weight(dtype, n, k, words, scales.float().contiguous(), input_scale)


def empty_codes(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Allocates x [..., k] in int8, with k padded to whole K tiles, and a scale for each row."""
    *outer, k = x.shape
    codes = x.new_empty((*outer, k + -k % K_TILE_SIZE), dtype=torch.int8)
    return codes, x.new_empty(outer, dtype=torch.float32)


def quantize_rows(x: torch.Tensor, fixed_scale: float | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns x [..., k] in int8, and each row's scale, in the shapes of empty_codes()."""
    device, k = current_device(), x.shape[-1]
    rows = x.numel() // k
    codes, scales = empty_codes(x)
    device.kernels[instance_name("quantize_rows", x.dtype)].launch(
        rows,
        launch_geometry.group_threads(device.card, device.manifest.subgroup_size, k // 8),
        out=codes,
        scales=scales,
        x=packed_rows(x),
        k=k,
        padded_k=codes.shape[-1],
        fixed_scale=fixed_scale or 0.0,
    )
    return codes, scales


def _library_gemm(
    out: torch.Tensor,
    codes: torch.Tensor,
    x_scales: torch.Tensor,
    weight: Int8Weight,
    bias: torch.Tensor | None,
) -> None:
    device, (rows, k) = current_device(), codes.shape
    for part in packed_gemm.output_ranges(weight.n, k + 4 * rows):
        words = weight.words[packed_gemm.tiles_of(part)]
        plain = codes.new_empty((len(words) * device.manifest.tile_columns, k))
        packed_gemm.launch_per_k_tile("repack_int8", words, plain=plain, unpack=True)
        sums, n = device.int8_matmul(codes, plain), part.stop - part.start
        device.kernels[instance_name("rescale_int32", out.dtype)].launch(
            rows,
            launch_geometry.group_threads(device.card, device.manifest.subgroup_size, n),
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
    """Returns x @ weight.T + bias for x [..., k], which it quantizes first."""
    check_operands(x, weight.n, weight.k, bias)
    return multiply_codes(*quantize_rows(x, weight.input_scale), weight, bias, activation)


@choices.tunable
def multiply_codes(
    codes: torch.Tensor,
    x_scales: torch.Tensor,
    weight: Int8Weight,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
) -> torch.Tensor:
    """Does what int8_linear() does, for activations that are quantized already."""
    device, rows, k = current_device(), x_scales.numel(), weight.words.shape[1] * K_TILE_SIZE
    check_operands(codes, weight.n, k, bias)
    family = row_family("gemv_w8a8", weight.dtype)
    choice = choices.look_up(device, "linear", family, rows, weight.n, k, variant=activation)
    on_library = choice.kernel == choices.LIBRARY if choice else rows > device.manifest.skinny_rows
    has_epilogue = not on_library and packed_gemm.has_epilogue(device, rows, weight.n)
    fused = activation if has_epilogue else None
    out = codes.new_empty((*codes.shape[:-1], output_width(weight.n, fused)), dtype=weight.dtype)
    if on_library:
        _library_gemm(out.view(rows, -1), codes.view(rows, k), x_scales, weight, bias)
    elif rows:
        packed_gemm.plan_gemv(device, family, rows, weight.n, k, fused, choice)(
            out=out,
            x=codes,
            packed=weight.words,
            x_scales=x_scales,
            scales=weight.scales,
            bias=bias,
        )
    return gated_activation(out, activation) if activation and not fused else out
