"""A decode-sized linear layer that also does the small work around it, in the same launch.

It can take its input as a deferred RMSNorm, give its result as one, and compute a side projection:
a second, small linear layer of the same input, with 16-bit weights.
"""

import functools
from typing import Any, NamedTuple

from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.device.base import Device
from vllm_arc.ops import choices, deferred_norm, linear, packed_gemm
from vllm_arc.ops.deferred_norm import DeferredNorm, NormWeights
from vllm_arc.ops.kernel_lookup import row_family
from vllm_arc.ops.launch_geometry import ceil_div
from vllm_arc.ops.quantized_linear import PackedWeight
from vllm_arc.ops.tensors import packed_rows

# The 16-bit GEMV reads its weight once for every few rows. One this small stays in the cache.
_SMALL_WEIGHT_BYTES, _SMALL_WEIGHT_ROWS = 2 << 20, 16


class FusedResult(NamedTuple):
    out: Tensor  # [..., n], with the residual if there is one
    side: Tensor | None  # [..., side n]
    norm: DeferredNorm | None  # of `out`


def suits_side(weight: object) -> bool:
    """Returns whether `weight` can be a side projection."""
    return (
        isinstance(weight, Tensor)
        and weight.nbytes <= _SMALL_WEIGHT_BYTES
        and weight.is_contiguous()
        and linear.suits_gemv(weight)
    )


def max_rows(weight: object, activation: str | None = None) -> int:
    """Returns the most rows for which fused_gemv() takes this weight, which may be none."""
    device = current_device()
    if isinstance(weight, Tensor) and linear.suits_gemv(weight):
        return max(device.dense_gemv_rows, _SMALL_WEIGHT_ROWS if suits_side(weight) else 0)
    if not isinstance(weight, PackedWeight) or weight.k % 32:
        return 0
    if activation and not packed_gemm.has_epilogue(device, 1, weight.n):
        return 0
    return _fused_rows(device, weight.family)


@functools.cache
def _fused_rows(device: Device, family: str) -> int:
    variants = (device.manifest.kernels[name].constants for name in device.row_variants(family))
    return max(constants["rows"] for constants in variants if constants["fused"])


@choices.tunable
def fused_gemv(
    x: Tensor | DeferredNorm,  # [..., k], of 1 to max_rows() rows
    weight: Tensor | PackedWeight,  # [n, k]
    bias: Tensor | None = None,
    activation: str | None = None,
    side_weight: Tensor | None = None,  # [side n, k]
    residual: Tensor | None = None,  # [..., n], given with `norm`
    norm: NormWeights | None = None,
    out: Tensor | None = None,  # as for quantized_linear(); only for a packed weight and no `norm`
) -> FusedResult:
    """Returns x @ weight.T + bias + residual, x @ side_weight.T, and the `norm` of the first."""
    device, values = current_device(), deferred_norm.values_of(x)
    n, k = weight.shape if isinstance(weight, Tensor) else (weight.n, weight.k)
    linear.check_operands(values, n, k, bias)
    rows = values.numel() // k
    if not 0 < rows <= (most := max_rows(weight, activation)):
        raise ValueError(f"The fused GEMV takes 1 to {most} rows of this weight, not {rows}.")
    family = row_family("dense_gemv", values.dtype) if isinstance(weight, Tensor) else weight.family
    choice = choices.look_up(device, "fused linear", family, rows, n, k, variant=activation)
    arguments: dict[str, Any]
    if isinstance(weight, Tensor):
        plan = linear.plan_dense_gemv(device, values.dtype, rows, n, k, activation, choice)
        arguments = {"weight": weight, "weight_stride": weight.stride(0)}
    else:
        plan = packed_gemm.plan_gemv(device, family, rows, n, k, activation, choice)
        arguments = weight.operands
    if isinstance(x, DeferredNorm):
        arguments |= x.consumer_arguments(True, with_squares=isinstance(weight, PackedWeight))
    else:
        arguments["x"] = packed_rows(x)
    if out is None:
        out = values.new_empty((*values.shape[:-1], linear.output_width(n, activation)))
    else:
        arguments["out_gap"] = packed_gemm.row_gap(out)
    side_out, deferred, side_groups = None, None, 0
    if side_weight is not None:
        if not suits_side(side_weight) or side_weight.shape[1] != k:
            raise ValueError(f"A side projection must be a small, contiguous weight of [n, {k}].")
        side_n, (side_rows, side_outputs) = len(side_weight), plan.side_block
        side_out = values.new_empty((*values.shape[:-1], side_n))
        side_groups = ceil_div(rows, side_rows) * ceil_div(side_n, side_outputs)
        arguments |= {"side_out": side_out, "side_weight": side_weight, "side_n": side_n}
    if residual is not None and norm is not None:
        deferred, producing = deferred_norm.produce(out, residual, norm, plan.group_outputs)
        arguments |= producing
    arguments |= {"out": out, "bias": bias, "side_groups": side_groups}
    plan.launch(plan.groups + side_groups, plan.threads, **plan.numbers | arguments)
    return FusedResult(out, side_out, deferred)
