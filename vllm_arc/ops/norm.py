"""RMSNorm over the last dimension."""

import functools

import torch

from vllm_arc.device import current_device
from vllm_arc.ops import launch_geometry
from vllm_arc.ops.int8_linear import empty_codes
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.tensors import dense_rows, packed_rows


@functools.cache  # a hit by position is cheaper than instance_name()'s by keyword
def _kernel_name(dtype: torch.dtype, run: int) -> str:
    return instance_name("rms_norm", dtype, run=run)


def _launch(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    residual_out: torch.Tensor | None,
    weight: torch.Tensor | None,
    epsilon: float,
    weight_offset: float,
    codes: torch.Tensor | None = None,
    scales: torch.Tensor | None = None,
    fixed_scale: float | None = None,
) -> torch.Tensor:
    width = x.shape[-1]
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    if x.is_contiguous():
        inner, outer_stride, inner_stride = 1, width, 0
    else:
        # Per-head norms see [tokens, heads, width] slices of a wider projection.
        x = dense_rows(x.reshape(-1, x.shape[-2] if x.dim() > 1 else 1, width))
        inner, (outer_stride, inner_stride, _) = x.shape[1], x.stride()
    addresses = x.data_ptr()
    if weight is not None:
        if weight.shape != (width,):
            raise ValueError(f"The weight is {list(weight.shape)}, but rows are {width} wide.")
        weight = weight.contiguous()
        addresses |= weight.data_ptr()
    if residual is not None:
        addresses |= residual.data_ptr()
    run = 1 if (width | outer_stride | inner_stride) % 8 or addresses % 16 else 8
    device = current_device()
    name = _kernel_name(x.dtype, run)
    if codes is not None:
        if run != 8:
            raise ValueError("Quantizing needs aligned rows whose width is a multiple of 8.")
        name = instance_name("rms_norm_int8", x.dtype)
    device.kernels[name].launch(
        out.numel() // width,
        launch_geometry.group_threads(device.card, device.manifest.subgroup_size, width // run),
        out=out,
        residual_out=residual_out,
        x=x,
        residual=residual,
        weight=weight,
        outer_stride=outer_stride,
        inner_stride=inner_stride,
        inner=inner,
        width=width,
        epsilon=epsilon,
        weight_offset=weight_offset,
        codes=codes,
        scales=scales,
        padded_width=0 if codes is None else codes.shape[-1],
        fixed_scale=fixed_scale or 0.0,
    )
    return out


def _residual_and_output(
    x: torch.Tensor, residual: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    if residual.shape != x.shape:
        raise ValueError(f"The residual is {list(residual.shape)}, not {list(x.shape)}.")
    residual = packed_rows(residual)
    return residual, torch.empty_like(residual)


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor | None, epsilon: float, weight_offset: float = 0.0
) -> torch.Tensor:
    """Normalizes x [..., width] and scales it by weight + weight_offset. Gemma's offset is one."""
    return _launch(x, None, None, weight, epsilon, weight_offset)


def add_rms_norm(
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor | None,
    epsilon: float,
    weight_offset: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the norm of x + residual, and that sum."""
    residual, total = _residual_and_output(x, residual)
    return _launch(x, residual, total, weight, epsilon, weight_offset), total


def rms_norm_to_int8(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor | None,
    epsilon: float,
    weight_offset: float,
    fixed_scale: float | None,
) -> tuple[torch.Tensor, ...]:
    """Returns the int8 codes and scales that quantize_rows() would give for the norm of x. With a
    residual it normalizes x + residual, and returns that sum as a third tensor."""
    codes, scales = empty_codes(x)
    total = None
    if residual is not None:
        residual, total = _residual_and_output(x, residual)
    _launch(
        packed_rows(x), residual, total, weight, epsilon, weight_offset, codes, scales, fixed_scale
    )
    return (codes, scales) if total is None else (codes, scales, total)
