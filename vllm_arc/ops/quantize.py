"""Quantizes 16-bit weights [n, k] on the device."""

from collections.abc import Callable
from dataclasses import replace

import torch

from vllm_arc.device import current_device
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.launch_geometry import ceil_div
from vllm_arc.ops.weight_formats import FP8, INT4, INT8, QuantizedWeight

_SUBGROUPS = 8
_VALUES_AT_ONCE = 1 << 21
_VALUES_IN_A_PIECE = 1 << 25


def group_size_for(k: int) -> int:
    """Returns the largest group size that divides k, or the smallest if none does."""
    return next((size for size in INT4.group_sizes if k % size == 0), INT4.group_sizes[-1])


def _grouped(weight: torch.Tensor, size: int) -> torch.Tensor:
    if extra := -weight.shape[1] % size:
        weight = torch.nn.functional.pad(weight, (0, extra))
    return weight.reshape(len(weight), -1, size)


def sym_int4(weight: torch.Tensor) -> QuantizedWeight:
    """Searches for the scale that minimises each group's squared error, weighted by magnitude."""
    n, k = weight.shape
    size = group_size_for(k)
    values = _grouped(weight, size).contiguous()
    codes = values.new_empty(values.shape, dtype=torch.uint8)
    scales = values.new_empty(values.shape[:2])
    device = current_device()
    device.kernels[instance_name("search_int4", weight.dtype)].launch(
        ceil_div(scales.numel(), _SUBGROUPS),
        _SUBGROUPS * device.manifest.subgroup_size,
        codes=codes,
        scales=scales,
        weights=values,
        groups=scales.numel(),
        size=size,
    )
    return QuantizedWeight(INT4, codes.view(n, -1)[:, :k], scales, size)


def _absmax_quantize(
    weight: torch.Tensor,
    size: int,
    largest_code: float,
    scale_dtype: torch.dtype,
    encode: Callable[[torch.Tensor], torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns codes and scales that map each group's largest magnitude to `largest_code`."""
    n, k = weight.shape
    codes = weight.new_empty((n, k), dtype=torch.uint8)
    scales = weight.new_empty((n, ceil_div(k, size)), dtype=scale_dtype)
    # A few rows at a time, so that the float32 copies stay small.
    step = max(_VALUES_AT_ONCE // k, 1)
    for rows in (slice(start, start + step) for start in range(0, n, step)):
        values = _grouped(weight[rows], size).float()
        scales[rows] = values.abs().amax(-1) / largest_code
        divisor = torch.where(scales[rows] == 0, 1.0, scales[rows].float())
        levels = values.div_(divisor[..., None]).clamp_(-largest_code, largest_code)
        codes[rows] = encode(levels).flatten(1)[:, :k]
    return codes, scales


def sym_int8(weight: torch.Tensor) -> QuantizedWeight:
    size = group_size_for(weight.shape[1])
    parts = _absmax_quantize(weight, size, 127, weight.dtype, lambda x: x.round_().add_(128).byte())
    return QuantizedWeight(INT8, *parts, size)


def fp8(weight: torch.Tensor) -> QuantizedWeight:
    def encode(levels: torch.Tensor) -> torch.Tensor:
        return levels.to(torch.float8_e4m3fn).view(torch.uint8)

    size = FP8.group_sizes[0]
    return QuantizedWeight(FP8, *_absmax_quantize(weight, size, 448, torch.float32, encode), size)


def in_pieces(
    scheme: Callable[[torch.Tensor], QuantizedWeight], weight: torch.Tensor, dtype: torch.dtype
) -> QuantizedWeight:
    """Quantizes a weight [n, k] that may be on the host, as `scheme` would in `dtype`.

    The device holds only a few of its rows in 16 bits at a time.
    """
    (n, k), device = weight.shape, current_device().torch_device
    step = 64 * max(_VALUES_IN_A_PIECE // k // 64, 1)  # a packed weight is sliced at such rows
    piece = scheme(weight[:step].to(device, dtype))
    if n <= step:
        return piece
    codes, scales = (part.new_empty((n, part.shape[1])) for part in (piece.codes, piece.scales))
    for start in range(0, n, step):
        rows = slice(start, start + step)
        piece = scheme(weight[rows].to(device, dtype)) if start else piece
        codes[rows], scales[rows] = piece.codes, piece.scales
    return replace(piece, codes=codes, scales=scales)


SCHEMES = {"sym_int4": sym_int4, "sym_int8": sym_int8, "fp8": fp8}
