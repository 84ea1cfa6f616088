"""Launches the tiled GEMM on packed weights, which csrc/gemm/tiled_gemm.hpp describes."""

import functools
from collections.abc import Callable

import torch

from vllm_arc.device.base import Device, Kernel
from vllm_arc.ops import gemm_geometry
from vllm_arc.ops.activation import activation_code
from vllm_arc.ops.choices import Choice
from vllm_arc.ops.gemm_geometry import TiledGrid
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.launch_geometry import ceil_div
from vllm_arc.ops.linear import output_width

_SUM_THREADS = 128
# The kernel's arguments that only a grouped GEMM uses.
_NO_RECORDS = dict.fromkeys(("record_bytes", "words_offset", "scales_offset", "zeros_offset"), 0)


def kernel_names(device: Device, family: str, dtype: torch.dtype) -> list[str]:
    """Returns the kernels that a linear layer's tiled GEMM launches, if the target uses it."""
    if not device.manifest.tiled_rows:
        return []
    return [*device.row_variants(family), instance_name("sum_splits", dtype)]


def bind(
    device: Device,
    kernel: Kernel,
    grid: TiledGrid,
    dtype: torch.dtype,
    rows: int,
    n: int,
    k: int,
    activation: str | None,
) -> Callable[..., None]:
    """Returns the launches of a linear layer's GEMM, with every argument bound but the tensors."""
    code, outputs = activation_code(activation, n), output_width(n, activation)
    multiply = functools.partial(
        kernel.launch,
        grid.groups,
        grid.teams * kernel.constants["subgroups"] * device.manifest.subgroup_size,
        half_tiles=outputs // device.manifest.tile_columns,
        rows=rows,
        k=k,
        block_rows=grid.block_rows,
        row_blocks=ceil_div(rows, grid.block_rows),
        split_stages=grid.split_stages,
        scale_coding=0,
        team_shift=grid.teams.bit_length() - 1,
        **_NO_RECORDS,
    )
    if grid.splits == 1:
        return functools.partial(multiply, n=outputs, activation=code)
    add_up = device.kernels[instance_name("sum_splits", dtype)].launch
    groups, plain = ceil_div(rows * outputs, 8 * _SUM_THREADS), activation_code(None, n)
    sizes = {"rows": rows, "n": outputs, "splits": grid.splits, "activation": code}

    def launch(out: torch.Tensor, bias: torch.Tensor | None, **operands: object) -> None:
        partials = out.new_empty((grid.splits, rows, n), dtype=torch.float32)
        multiply(partials=partials, n=n, activation=plain, **operands)
        add_up(groups, _SUM_THREADS, out=out, partials=partials, bias=bias, **sizes)

    return launch


@functools.lru_cache(maxsize=8192)
def plan(
    device: Device,
    family: str,
    dtype: torch.dtype,
    rows: int,
    n: int,
    k: int,
    activation: str | None,
    choice: Choice | None = None,
) -> Callable[..., None]:
    """Chooses the instance of `family` and the grid that should be fastest, and binds them."""
    manifest = device.manifest
    if choice and choice.splits:
        kernel = device.kernels[choice.kernel]
        shape = rows, n, k, ceil_div(rows, kernel.constants["rows"]) + choice.more_blocks
        grid = gemm_geometry.tiled_grid(
            device.card,
            kernel.constants,
            manifest.tile_columns,
            *shape,
            choice.splits,
            choice.teams,
        )
        return bind(device, kernel, grid, dtype, rows, n, k, activation)
    grids = {
        name: gemm_geometry.tiled_gemm(
            device.card, manifest.kernels[name].constants, manifest.tile_columns, rows, n, k
        )
        for name in ([choice.kernel] if choice else device.row_variants(family))
    }
    name = min(grids, key=lambda name: grids[name].cost)
    return bind(device, device.kernels[name], grids[name], dtype, rows, n, k, activation)
