"""Linear layers with 16-bit weights: our GEMV for a few rows, and torch's library for more.

Here and in the quantized linear layers, an `activation` applies gated_activation() to the result,
which halves its width.
"""

import functools
from collections.abc import Callable

import torch

from vllm_arc.device import current_device
from vllm_arc.device.base import Device
from vllm_arc.ops import launch_geometry
from vllm_arc.ops.activation import activation_code, gated_activation
from vllm_arc.ops.kernel_lookup import row_family
from vllm_arc.ops.tensors import is_aligned, packed_rows


def check_operands(x: torch.Tensor, n: int, k: int, bias: torch.Tensor | None) -> None:
    """Raises ValueError unless x [..., k] and bias [n] fit a weight [n, k]."""
    if x.shape[-1] != k or (bias is not None and (bias.shape != (n,) or bias.stride(0) != 1)):
        shapes = f"x {list(x.shape)}" + ("" if bias is None else f" and bias {list(bias.shape)}")
        raise ValueError(f"A weight of [{n}, {k}] does not fit {shapes}.")


def output_width(n: int, activation: str | None) -> int:
    return n // 2 if activation else n


def suits_gemv(weight: torch.Tensor) -> bool:
    """Returns whether our GEMV can read the rows of `weight`, which it does 16 bytes at a time."""
    return weight.shape[1] % 8 == 0 and is_aligned(weight)


@functools.lru_cache(maxsize=1024)
def _plan(
    device: Device, dtype: torch.dtype, rows: int, n: int, k: int, activation: str | None
) -> Callable[..., None]:
    kernel = device.kernel_for_rows(row_family("dense_gemv", dtype), rows)
    code, lanes = activation_code(activation, n), device.manifest.subgroup_size
    n = output_width(n, activation)
    grid = launch_geometry.dense_gemv(
        device.card, kernel.constants, lanes, rows, n, k, bool(activation)
    )
    sizes = {"rows": rows, "n": n, "k": k, "row_blocks": grid.row_blocks, "activation": code}
    return functools.partial(kernel.launch, grid.groups, grid.splits * lanes, **sizes)


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
) -> torch.Tensor:
    """Returns x @ weight.T + bias for x [..., k] and weight [n, k]."""
    n, k = weight.shape
    check_operands(x, n, k, bias)
    device = current_device()
    rows = x.numel() // k
    if not 0 < rows <= device.dense_gemv_rows or not suits_gemv(weight):
        out = device.matmul(x, weight, bias)
        return gated_activation(out, activation) if activation else out
    out = x.new_empty((*x.shape[:-1], output_width(n, activation)))
    _plan(device, x.dtype, rows, n, k, activation)(
        out=out, x=packed_rows(x), weight=weight, bias=bias, weight_stride=weight.stride(0)
    )
    return out
