"""What the products on packed weights share. See csrc/gemm/formats.hpp for slabs."""

import functools
from collections.abc import Callable, Iterator

import torch

from vllm_arc.device import current_device
from vllm_arc.device.base import Device
from vllm_arc.ops import launch_geometry
from vllm_arc.ops.activation import activation_code
from vllm_arc.ops.launch_geometry import K_TILE_SIZE, ceil_div
from vllm_arc.ops.linear import output_width

OUTPUT_MULTIPLE = 64  # holds a whole number of every tiling's work-groups
SCRATCH_BYTES = 64 << 20
_REPACK_SUBGROUPS = 8
_WIDEST_GROUP = 32  # outputs


def padded(codes: torch.Tensor, value: int) -> torch.Tensor:
    """Codes [n, k], contiguous and extended to whole slabs."""
    n, k = codes.shape
    extra = (0, -k % K_TILE_SIZE, 0, -n % OUTPUT_MULTIPLE)
    return (
        torch.nn.functional.pad(codes, extra, value=value) if any(extra) else codes
    ).contiguous()


def empty_words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Room for padded codes: int32 [tiles, slabs, words per slab]."""
    columns = current_device().manifest.tile_columns
    shape = (
        len(codes) // columns,
        codes.shape[1] // K_TILE_SIZE,
        columns * K_TILE_SIZE * bits // 32,
    )
    return codes.new_empty(shape, dtype=torch.int32)


def tiles_of(outputs: slice) -> slice:
    columns = current_device().manifest.tile_columns
    return slice(outputs.start // columns, ceil_div(outputs.stop, columns))


def launch_per_k_tile(name: str, words: torch.Tensor, /, **arguments: object) -> None:
    device = current_device()
    tiles, k_tiles, _ = words.shape
    device.kernels[name].launch(
        ceil_div(tiles * k_tiles, _REPACK_SUBGROUPS),
        _REPACK_SUBGROUPS * device.manifest.subgroup_size,
        packed=words,
        k_tiles=k_tiles,
        total_k_tiles=tiles * k_tiles,
        **arguments,
    )


def output_ranges(n: int, bytes_per_output: int) -> Iterator[slice]:
    """Even parts of the outputs, each of which needs at most SCRATCH_BYTES."""
    # Library kernels work in tiles of 256 outputs, so whole ones waste nothing.
    unit = 256 if SCRATCH_BYTES // bytes_per_output >= 1024 else OUTPUT_MULTIPLE
    most = max(SCRATCH_BYTES // bytes_per_output // unit, 1)
    units = ceil_div(n, unit)
    step = ceil_div(units, ceil_div(units, most)) * unit
    return (slice(start, min(start + step, n)) for start in range(0, n, step))


def has_epilogue(device: Device, rows: int, n: int) -> bool:
    """Whether the product's own kernel can apply an activation: up must start a work-group."""
    return rows <= device.manifest.skinny_rows and n % (2 * _WIDEST_GROUP) == 0


@functools.lru_cache(maxsize=8192)
def plan_gemv(
    device: Device, family: str, rows: int, n: int, k: int, activation: str | None
) -> Callable[..., None]:
    """The launch of a product on csrc/gemm/split_k_tiles.hpp, less its tensors."""
    # Rows are spread evenly over the fewest blocks, so that one more row never doubles the work.
    tallest = device.manifest.kernels[device.row_variants(family)[-1]].constants["rows"]
    kernel = device.kernel_for_rows(family, ceil_div(rows, ceil_div(rows, tallest)))
    code, columns = activation_code(activation, n), device.manifest.tile_columns
    n = output_width(n, activation)
    grid = launch_geometry.quantized_gemv(
        device.card, kernel.constants, columns, rows, n, k, bool(activation)
    )
    threads = grid.splits * device.manifest.subgroup_size
    sizes = {"rows": rows, "n": n, "k": k, "row_blocks": grid.row_blocks, "activation": code}
    return functools.partial(kernel.launch, grid.groups, threads, **sizes)
