"""What the GEMMs on packed weights share. csrc/gemm/formats.hpp describes the K tile layout."""

import functools
from collections.abc import Iterator

import torch

from vllm_arc.device import current_device
from vllm_arc.device.base import Device
from vllm_arc.ops import gemm_geometry
from vllm_arc.ops.activation import activation_code
from vllm_arc.ops.choices import Choice
from vllm_arc.ops.launch_geometry import K_TILE_SIZE, ceil_div
from vllm_arc.ops.linear import UNFUSED, GemvLaunch, output_width

OUTPUT_MULTIPLE = 64  # holds a whole number of every tiling's work-groups
SCRATCH_BYTES = 64 << 20  # for the part of a weight that is unpacked for torch's library
_REPACK_SUBGROUPS = 8
_WIDEST_GROUP = 32  # the most outputs that a work-group computes


def padded(codes: torch.Tensor, value: int) -> torch.Tensor:
    """Returns codes [n, k], contiguous and padded with `value` to whole tiles in n and k."""
    n, k = codes.shape
    extra = (0, -k % K_TILE_SIZE, 0, -n % OUTPUT_MULTIPLE)
    return (
        torch.nn.functional.pad(codes, extra, value=value) if any(extra) else codes
    ).contiguous()


def empty_words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Allocates the packed form of padded codes: int32 [tiles, K tiles, words per K tile]."""
    columns = current_device().manifest.tile_columns
    shape = (
        len(codes) // columns,
        codes.shape[1] // K_TILE_SIZE,
        columns * K_TILE_SIZE * bits // 32,
    )
    return codes.new_empty(shape, dtype=torch.int32)


def tiles_of(outputs: slice) -> slice:
    """Returns the range of tiles that holds a range of outputs."""
    columns = current_device().manifest.tile_columns
    return slice(outputs.start // columns, ceil_div(outputs.stop, columns))


def launch_per_k_tile(
    name: str, words: torch.Tensor, tiles: int | None = None, /, **arguments: object
) -> None:
    """Launches a packing or unpacking kernel, with a sub-group for each K tile of `words`, or of
    that many of its column `tiles`."""
    device, k_tiles = current_device(), words.shape[1]
    tiles = len(words) if tiles is None else tiles
    device.kernels[name].launch(
        ceil_div(tiles * k_tiles, _REPACK_SUBGROUPS),
        _REPACK_SUBGROUPS * device.manifest.subgroup_size,
        packed=words,
        k_tiles=k_tiles,
        total_k_tiles=tiles * k_tiles,
        **arguments,
    )


def row_gap(out: torch.Tensor) -> int:
    """Returns the values between the rows of a range [..., n] of a contiguous tensor."""
    n = out.shape[-1]
    return out.view(-1, n).stride(0) - n if out.numel() > n else 0


def output_ranges(n: int, bytes_per_output: int) -> Iterator[slice]:
    """Divides n outputs into even ranges, each of which needs at most SCRATCH_BYTES."""
    # Library kernels work in tiles of 256 outputs, so whole ones waste nothing.
    unit = 256 if SCRATCH_BYTES // bytes_per_output >= 1024 else OUTPUT_MULTIPLE
    max_units = max(SCRATCH_BYTES // bytes_per_output // unit, 1)
    units = ceil_div(n, unit)
    step = ceil_div(units, ceil_div(units, max_units)) * unit
    return (slice(start, min(start + step, n)) for start in range(0, n, step))


def has_epilogue(device: Device, rows: int, n: int) -> bool:
    """Returns whether the GEMM's own kernel can apply a gated activation. For that, the up half of
    the outputs must begin at a work-group's boundary."""
    return rows <= device.manifest.skinny_rows and n % (2 * _WIDEST_GROUP) == 0


@functools.lru_cache(maxsize=8192)
def plan_gemv(
    device: Device,
    family: str,
    rows: int,
    n: int,
    k: int,
    activation: str | None,
    choice: Choice | None = None,
) -> GemvLaunch:
    """Returns the launch of a GEMM of `family`, with every argument bound but its tensors."""
    # Rows are spread evenly over the fewest blocks, so that one more row never doubles the work.
    max_rows = device.manifest.kernels[device.row_variants(family)[-1]].constants["rows"]
    block_rows = ceil_div(rows, ceil_div(rows, max_rows))
    kernel = device.kernels[choice.kernel] if choice else device.kernel_for_rows(family, block_rows)
    code, columns = activation_code(activation, n), device.manifest.tile_columns
    n = output_width(n, activation)
    grid = gemm_geometry.quantized_gemv(
        device.card, kernel.constants, columns, rows, n, k, bool(activation)
    )
    if choice:
        grid = gemm_geometry.with_splits(
            device.card, kernel.constants, grid, choice.splits, bool(activation)
        )
    # A kernel that keeps Alchemist's EU fusion takes whole pairs of sub-groups.
    subgroups = grid.splits + grid.splits % 2 * kernel.constants.get("paired", 0)
    threads = subgroups * device.manifest.subgroup_size
    sizes = {"rows": rows, "n": n, "k": k, "row_blocks": grid.row_blocks, "activation": code}
    constants, side_block = kernel.constants, (0, 0)
    if "fused" in constants:  # W8A8's kernel has none of these arguments
        sizes |= UNFUSED | {"square_count": 0, "scale_coding": 0, "out_gap": 0}
        side_block = constants["side_rows"], constants["side_outputs"]
    outputs = constants["tiles"] * columns
    return GemvLaunch(kernel.launch, grid.groups, threads, sizes, outputs, side_block)
