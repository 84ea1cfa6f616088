"""A linear layer's weight on the device, behind one interface for every format."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.ops import int8_linear, linear, quantized_linear
from vllm_arc.ops.kernel_lookup import row_family
from vllm_arc.ops.weight_formats import QuantizedWeight
from vllm_arc.quantization.readers import W8A8

Plain = Tensor | QuantizedWeight | W8A8


@dataclass(frozen=True, slots=True)
class Weight:
    """A packed weight of `n` outputs, with the function that multiplies by it."""

    label: str
    n: int
    stored: Any
    multiply: Callable[..., Tensor]  # takes x, `stored`, the bias and an optional activation
    kernel_names: Sequence[str]

    @property
    def tensors(self) -> list[Tensor]:
        stored = self.stored
        parts = (
            [stored]
            if isinstance(stored, Tensor)
            else [getattr(stored, f.name) for f in fields(stored)]
        )
        return [part for part in parts if isinstance(part, Tensor)]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


def _kind(part: Plain) -> object:
    if isinstance(part, QuantizedWeight):
        return part.format, part.group_size
    return ("w8a8", part.input_scale) if isinstance(part, W8A8) else None


def _join(parts: list[Any], name: str) -> Any:
    tensors = [getattr(part, name) for part in parts]
    return tensors[0] if len(tensors) == 1 or tensors[0] is None else torch.cat(tensors)


def _with_zeros(part: QuantizedWeight) -> QuantizedWeight:
    if part.zeros is not None:
        return part
    middle = torch.full_like(part.scales, part.format.zero_code, dtype=torch.uint8)
    return replace(part, zeros=middle)


def check_scales(scales: Tensor, dtype: torch.dtype) -> None:
    """Raises ValueError if a scale is not finite once it is converted to `dtype`."""
    if scales.is_floating_point() and not scales.to(dtype).isfinite().all():
        raise ValueError(f"its scales are not all finite in {dtype}")


def check_weight(weight: QuantizedWeight, dtype: torch.dtype) -> None:
    """Raises ValueError unless all that scales the codes is finite as the device stores it."""
    for per_group in (weight.scales, weight.mins):
        if per_group is not None:
            check_scales(per_group, weight.format.scale_dtype or dtype)
    if weight.block_scales is not None:
        check_scales(weight.block_scales, torch.float32)


def _pack(parts: list[Any], dtype: torch.dtype) -> Weight:
    first = parts[0]
    if isinstance(first, QuantizedWeight):
        if any(part.zeros is not None for part in parts):
            parts = list(map(_with_zeros, parts))
        joined = replace(first, **{name: _join(parts, name) for name in parts[0].tensors})
        check_weight(joined, dtype)
        packed = quantized_linear.pack(joined, dtype)
        gemm = quantized_linear.quantized_linear
        return Weight(first.format.name, packed.n, packed, gemm, packed.kernel_names())
    if isinstance(first, W8A8):
        scales = _join(parts, "scales")
        check_scales(scales, torch.float32)
        int8 = int8_linear.pack(_join(parts, "values"), scales, first.input_scale, dtype)
        return Weight("W8A8", int8.n, int8, int8_linear.int8_linear, int8.kernel_names())
    # A copy, because a checkpoint's tensor may be a view of a mapped file.
    return dense_weight(torch.cat(parts))


def dense_weight(dense: Tensor) -> Weight:
    """Wraps a 16-bit weight [n, k]. It lists no kernels if our GEMV cannot read its rows."""
    family = row_family("dense_gemv", dense.dtype)
    names = current_device().row_variants(family) if linear.suits_gemv(dense) else []
    return Weight("16-bit", len(dense), dense, linear.linear, names)


def after_zeros(weight: Weight, count: int) -> Weight:
    """Returns a weight that pads x with `count` leading zeros, for columns of another rank."""

    def gemm(x: Tensor, *rest: Any) -> Tensor:
        return weight.multiply(torch.nn.functional.pad(x, (count, 0)), *rest)

    return replace(weight, multiply=gemm) if count else weight


def multiply(x: Tensor, weights: Sequence[Weight], bias: Tensor | None) -> Tensor:
    """Multiplies x [..., k] by each weight, and concatenates the outputs."""
    if len(weights) == 1:
        return weights[0].multiply(x, weights[0].stored, bias)
    tiled = x.numel() // x.shape[-1] in current_device().manifest.tiled_rows
    if tiled or any(weight.multiply is not quantized_linear.quantized_linear for weight in weights):
        parts = zip(weights, _split(bias, weights), strict=True)
        return torch.cat([weight.multiply(x, weight.stored, own) for weight, own in parts], -1)
    out, parts_of_out = side_by_side(x, weights, bias)
    for packed, own_bias, own_out in parts_of_out:
        quantized_linear.quantized_linear(x, packed, own_bias, out=own_out)
    return out


def _split(whole: Tensor | None, weights: Sequence[Weight]) -> Sequence[Tensor | None]:
    return [None] * len(weights) if whole is None else whole.split([w.n for w in weights], -1)


def side_by_side(
    x: Tensor, weights: Sequence[Weight], bias: Tensor | None
) -> tuple[Tensor, Iterator[tuple[Any, Tensor | None, Tensor | None]]]:
    """Allocates the outputs of several weights for x [..., k] as one tensor. Returns it, and each
    stored weight with its parts of the bias and of that tensor."""
    out = x.new_empty((*x.shape[:-1], sum(weight.n for weight in weights)))
    stored = (weight.stored for weight in weights)
    return out, zip(stored, _split(bias, weights), _split(out, weights), strict=True)


def pack_parts(parts: Sequence[Plain], dtype: torch.dtype) -> list[Weight]:
    """Packs the parts of a fused layer, such as Q, K and V. Neighbours in one format are joined."""
    return [_pack(list(group), dtype) for _, group in groupby(parts, _kind)]
