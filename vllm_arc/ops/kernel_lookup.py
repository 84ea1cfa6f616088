"""Finds kernel instances in the manifest, by their op and variant keys (see tools/catalog.py).

A name depends on the op and the keys alone, not on the target. So names are cached for the whole
process, and the look-up before a launch is one hit in that cache.
"""

import functools

import torch

from vllm_arc.device import current_device
from vllm_arc.device.manifest import KernelInfo
from vllm_arc.ops.tensors import suffix

# A 16-bit torch dtype, or the catalog's name for a dtype, such as "f32".
DType = torch.dtype | str


def instances(op: str, dtype: DType | None = None, **variant: str | int) -> list[KernelInfo]:
    """Returns the current device's instances of `op` that match, whatever their other keys."""
    if dtype is not None:
        variant["dtype"] = dtype if isinstance(dtype, str) else suffix(dtype)
    return current_device().manifest.instances(op, **variant)


def _only(names: set[str | None], op: str, variant: dict[str, object]) -> str:
    if len(names) != 1 or (name := next(iter(names))) is None:
        raise KeyError(f"The manifest has no single {op} kernel for {variant}.")
    return name


@functools.cache
def instance_name(op: str, dtype: DType | None = None, **variant: str | int) -> str:
    """Returns the name of the one instance that matches, which is its key in `Device.kernels`."""
    found = instances(op, dtype, **variant)
    return _only({kernel.name for kernel in found}, op, {"dtype": dtype, **variant})


@functools.cache
def row_family(op: str, dtype: DType, **variant: str | int) -> str:
    """Returns the name shared by a GEMM's instances that differ only in their number of rows,
    which `Device.row_variants()` and `Device.kernel_for_rows()` take."""
    found = instances(op, dtype, **variant)
    return _only({kernel.row_family for kernel in found}, op, {"dtype": dtype, **variant})
