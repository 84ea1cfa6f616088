"""x @ weight.T + bias for 16-bit weights: our GEMV for a few rows, torch's library for more."""

import functools
from collections.abc import Callable

import torch

from vllm_arc import device
from vllm_arc.device.base import Device
from vllm_arc.ops import plans
from vllm_arc.ops.tensors import is_aligned, packed_rows, suffix


def check_operands(x: torch.Tensor, n: int, k: int, bias: torch.Tensor | None) -> None:
    if x.shape[-1] != k or (bias is not None and (bias.shape != (n,) or bias.stride(0) != 1)):
        shapes = f"x {list(x.shape)}" + ("" if bias is None else f" and bias {list(bias.shape)}")
        raise ValueError(f"A weight of [{n}, {k}] does not fit {shapes}.")


def suits_gemv(weight: torch.Tensor) -> bool:
    return weight.shape[1] % 8 == 0 and is_aligned(weight)


@functools.lru_cache(maxsize=1024)
def _plan(on: Device, dtype: torch.dtype, rows: int, n: int, k: int) -> Callable[..., None]:
    kernel = on.kernel_for_rows(f"dense_gemv_{suffix(dtype)}", rows)
    lanes = on.manifest.subgroup_size
    grid = plans.dense_gemv(on.card, kernel.constants, lanes, rows, n, k)
    sizes = {"rows": rows, "n": n, "k": k, "row_blocks": grid.row_blocks}
    return functools.partial(kernel.launch, grid.groups, grid.splits * lanes, **sizes)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    n, k = weight.shape
    check_operands(x, n, k, bias)
    on = device.current()
    rows = x.numel() // k
    if not 0 < rows <= on.dense_gemv_rows or not suits_gemv(weight):
        return on.matmul(x, weight, bias)
    out = x.new_empty((*x.shape[:-1], n))
    _plan(on, x.dtype, rows, n, k)(
        out=out, x=packed_rows(x), weight=weight, bias=bias, weight_stride=weight.stride(0)
    )
    return out
