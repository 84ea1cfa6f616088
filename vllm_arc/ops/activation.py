"""The activations of an MLP: gated ones such as SiLU-and-mul, and the squared ReLU."""

import functools

import torch

from vllm_arc.device import current_device
from vllm_arc.device.manifest import catalog_facts
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.launch_geometry import ceil_div
from vllm_arc.ops.tensors import dense_rows, packed_rows

_CODES, _NO_ACTIVATION = catalog_facts().activations, catalog_facts().no_activation
# Only experts have gpt-oss's clamped SwiGLU.
ACTIVATIONS = tuple(name for name in _CODES if name != "clamped_swiglu")
RELU_SQUARED = "relu_squared"  # of an MLP that has no gate projection
_THREADS = 256


def activation_code(activation: str | None, width: int) -> int:
    """Returns the kernels' `activation` argument. `width` counts gate and up together."""
    if activation is None:
        return _NO_ACTIVATION
    if width % 2 or activation not in ACTIVATIONS:
        given = f"{width} and {activation!r}"
        raise ValueError(f"Expected an even width and one of {ACTIVATIONS}, not {given}.")
    return _CODES[activation]


@functools.cache  # a hit by position is cheaper than instance_name()'s by keyword
def _kernel_name(dtype: torch.dtype, run: int) -> str:
    return instance_name("gated_activation", dtype, run=run)


def gated_activation(x: torch.Tensor, activation: str) -> torch.Tensor:
    """Returns activation(gate) * up [..., n] for x [..., 2 * n], which is gate and then up."""
    code, width = activation_code(activation, x.shape[-1]), x.shape[-1] // 2
    out = x.new_empty((*x.shape[:-1], width))
    x = dense_rows(x.reshape(-1, 2 * width))
    return _launch(out, x, x.stride(0), width, code)


def gated_activation_of_halves(halves: torch.Tensor, activation: str) -> torch.Tensor:
    """Returns activation(gate) * up [rows, n] for the two as one contiguous [2, rows, n]."""
    _, rows, width = halves.shape
    return _launch(halves.new_empty((rows, width)), halves, width, rows * width, _CODES[activation])


def relu_squared(x: torch.Tensor, in_place: bool = False) -> torch.Tensor:
    """Returns relu(x) ** 2. With `in_place`, it may overwrite x."""
    x = packed_rows(x)
    out = x if in_place else torch.empty_like(x)
    current_device().kernels[instance_name("relu_squared", x.dtype)].launch(
        ceil_div(x.numel(), 8 * _THREADS), _THREADS, out=out, x=x, count=x.numel()
    )
    return out


def _launch(
    out: torch.Tensor, x: torch.Tensor, row_stride: int, up_offset: int, code: int
) -> torch.Tensor:
    width = out.shape[-1]
    run = 1 if (width | row_stride) % 8 or x.data_ptr() % 16 else 8
    groups_per_row = ceil_div(width, run * _THREADS)
    current_device().kernels[_kernel_name(x.dtype, run)].launch(
        out.numel() // width * groups_per_row,
        _THREADS,
        out=out,
        x=x,
        row_stride=row_stride,
        up_offset=up_offset,
        width=width,
        groups_per_row=groups_per_row,
        activation=code,
    )
    return out
