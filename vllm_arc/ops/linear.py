"""Linear layers with 16-bit weights: our GEMV for a few rows, and torch's library for more.

Here and in the quantized linear layers, an `activation` applies gated_activation() to the result,
which halves its width.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from vllm_arc.device import current_device
from vllm_arc.device.base import Device
from vllm_arc.ops import choices, gemm_geometry
from vllm_arc.ops.activation import activation_code, gated_activation
from vllm_arc.ops.choices import LIBRARY, Choice
from vllm_arc.ops.deferred_norm import NO_NORM
from vllm_arc.ops.kernel_lookup import row_family
from vllm_arc.ops.tensors import is_aligned, packed_rows

# The numbers of a GEMV that fuses nothing; see fused_gemv.py.
UNFUSED = NO_NORM | {"side_n": 0, "side_groups": 0}
_TUNED_ROWS = 16  # the most for which the tuner may prefer our GEMV to torch's library


@dataclass(frozen=True, slots=True)
class GemvLaunch:
    """A GEMV's launch, which is called with its tensors."""

    launch: Callable[..., None]
    groups: int
    threads: int
    numbers: dict[str, int]
    group_outputs: int  # output channels of a work-group
    side_block: tuple[int, int]  # rows and output channels of a side projection's work-group

    def __call__(self, **tensors: object) -> None:
        self.launch(self.groups, self.threads, **self.numbers | tensors)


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
def plan_dense_gemv(
    device: Device,
    dtype: torch.dtype,
    rows: int,
    n: int,
    k: int,
    activation: str | None,
    choice: Choice | None = None,
) -> GemvLaunch:
    family = row_family("dense_gemv", dtype)
    kernel = device.kernels[choice.kernel] if choice else device.kernel_for_rows(family, rows)
    code, lanes = activation_code(activation, n), device.manifest.subgroup_size
    n = output_width(n, activation)
    grid = gemm_geometry.dense_gemv(
        device.card, kernel.constants, lanes, rows, n, k, bool(activation)
    )
    if choice:
        grid = gemm_geometry.with_splits(
            device.card, kernel.constants, grid, choice.splits, bool(activation)
        )
    sizes = {"rows": rows, "n": n, "k": k, "row_blocks": grid.row_blocks, "activation": code}
    block = kernel.constants["rows"], kernel.constants["outputs"]
    threads = grid.splits * lanes
    return GemvLaunch(kernel.launch, grid.groups, threads, sizes | UNFUSED, block[1], block)


@choices.tunable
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
    most = _TUNED_ROWS if device.choices else device.dense_gemv_rows
    choice, on_gemv = None, 0 < rows <= most and suits_gemv(weight)
    if on_gemv:
        family = row_family("dense_gemv", x.dtype)
        choice = choices.look_up(device, "linear", family, rows, n, k, variant=activation)
        on_gemv = choice.kernel != LIBRARY if choice else rows <= device.dense_gemv_rows
    if not on_gemv:
        out = device.matmul(x, weight, bias)
        return gated_activation(out, activation) if activation else out
    out = x.new_empty((*x.shape[:-1], output_width(n, activation)))
    plan_dense_gemv(device, x.dtype, rows, n, k, activation, choice)(
        out=out, x=packed_rows(x), weight=weight, bias=bias, weight_stride=weight.stride(0)
    )
    return out
