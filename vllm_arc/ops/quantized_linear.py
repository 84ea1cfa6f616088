"""x @ weight.T + bias for group-wise int4 weights.

Decode-sized products decode the weights in registers. Larger ones dequantize a slab of the weight
at a time and hand it to torch's library, so scratch memory does not grow with the layer.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from vllm_arc import device
from vllm_arc.device.base import Device
from vllm_arc.ops import plans
from vllm_arc.ops.linear import check_operands
from vllm_arc.ops.plans import SLAB_DEPTH, ceil_div
from vllm_arc.ops.quantize import GROUP_SIZES
from vllm_arc.ops.tensors import packed_rows, suffix

_OUTPUT_MULTIPLE = 64  # holds a whole number of every tiling's work-groups
_REPACK_SUBGROUPS = 8
SCRATCH_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class PackedWeight:
    """In the layout of the device and target that packed it."""

    words: torch.Tensor  # int32 [tiles, slabs, words per slab]
    scales: torch.Tensor  # [tiles, groups, tile columns]
    n: int
    k: int
    group_size: int


def _launch_per_slab(name: str, words: torch.Tensor, **arguments: object) -> None:
    on = device.current()
    tiles, slabs, _ = words.shape
    on.kernels[name].launch(
        ceil_div(tiles * slabs, _REPACK_SUBGROUPS),
        _REPACK_SUBGROUPS * on.manifest.subgroup_size,
        packed=words,
        slabs=slabs,
        total_slabs=tiles * slabs,
        **arguments,
    )


def pack(codes: torch.Tensor, scales: torch.Tensor, group_size: int) -> PackedWeight:
    """From codes (uint8 [n, k], 0 to 15) and scales ([n, groups], in the activations' dtype)."""
    n, k = codes.shape
    if group_size not in GROUP_SIZES or scales.shape != (n, ceil_div(k, group_size)):
        raise ValueError(
            f"Scales {list(scales.shape)} in groups of {group_size} do not fit codes [{n}, {k}]. "
            f"Groups may be {GROUP_SIZES}."
        )
    columns = device.current().manifest.tile_columns
    extra_n, slabs = -n % _OUTPUT_MULTIPLE, ceil_div(k, SLAB_DEPTH)
    tiles, groups = (n + extra_n) // columns, slabs * SLAB_DEPTH // group_size
    codes = pad(codes, (0, -k % SLAB_DEPTH, 0, extra_n), value=8).contiguous()
    scales = pad(scales, (0, groups - scales.shape[1], 0, extra_n))
    words = codes.new_empty((tiles, slabs, columns * SLAB_DEPTH // 8), dtype=torch.int32)
    _launch_per_slab("pack_int4", words, codes=codes)
    tiled_scales = scales.reshape(tiles, columns, groups).transpose(1, 2).contiguous()
    return PackedWeight(words, tiled_scales, n, k, group_size)


def dequantize(weight: PackedWeight, start: int = 0, stop: int | None = None) -> torch.Tensor:
    """Rows [start, stop) of the weight. `start` is a multiple of 64."""
    stop = weight.n if stop is None else min(stop, weight.n)
    columns = weight.scales.shape[2]
    tiles = slice(start // columns, ceil_div(stop, columns))
    words, scales = weight.words[tiles], weight.scales[tiles]
    out = scales.new_empty((words.shape[0] * columns, words.shape[1] * SLAB_DEPTH))
    _launch_per_slab(
        f"dequantize_int4_{suffix(scales.dtype)}",
        words,
        out=out,
        scales=scales,
        group_shift=weight.group_size.bit_length() - 1,
    )
    return out[: stop - start, : weight.k]


def _by_slabs(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None) -> torch.Tensor:
    on = device.current()
    step = max(SCRATCH_BYTES // (2 * weight.k * _OUTPUT_MULTIPLE), 1) * _OUTPUT_MULTIPLE
    if step >= weight.n:
        return on.matmul(x, dequantize(weight), bias)
    out = x.new_empty((*x.shape[:-1], weight.n))
    for start in range(0, weight.n, step):
        part = slice(start, start + step)
        slab = dequantize(weight, start, start + step)
        out[..., part] = on.matmul(x, slab, None if bias is None else bias[part])
    return out


def gemv_family(dtype: torch.dtype, group_size: int) -> str:
    return f"gemv_int4_{suffix(dtype)}_g{group_size}"


@functools.lru_cache(maxsize=4096)
def _plan(
    on: Device, dtype: torch.dtype, group_size: int, rows: int, n: int, k: int
) -> Callable[..., None]:
    kernel = on.kernel_for_rows(gemv_family(dtype, group_size), rows)
    grid = plans.quantized_gemv(on.card, kernel.constants, on.manifest.tile_columns, rows, n, k)
    threads = grid.splits * on.manifest.subgroup_size
    sizes = {"rows": rows, "n": n, "k": k, "row_blocks": grid.row_blocks}
    return functools.partial(kernel.launch, grid.groups, threads, **sizes)


def quantized_linear(
    x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None = None
) -> torch.Tensor:
    n, k = weight.n, weight.k
    check_operands(x, n, k, bias)
    on = device.current()
    rows = x.numel() // k
    if not 0 < rows <= on.quantized_gemv_rows:
        return _by_slabs(x, weight, bias)
    out = x.new_empty((*x.shape[:-1], n))
    if extra := -k % 32:
        x = pad(x, (0, extra))
    _plan(on, x.dtype, weight.group_size, rows, n, k + extra)(
        out=out, x=packed_rows(x), packed=weight.words, scales=weight.scales, bias=bias
    )
    return out
