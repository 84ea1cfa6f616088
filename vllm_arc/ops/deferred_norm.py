"""A residual add and RMSNorm that the GEMVs on both sides share, so that it takes no launch.

csrc/fused/deferred_norm.hpp explains the method. This module holds the kernels' arguments for it.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.ops.launch_geometry import ceil_div
from vllm_arc.ops.tensors import packed_rows

# The numbers of a launch that neither produces nor consumes a norm. Its pointers are left null.
NO_NORM = {"squares_pitch": 0, "weight_scale": 0, "weight_shift": 0, "norm_gain": 0, "epsilon": 0}


@dataclass(eq=False)
class NormWeights:
    """An RMSNorm that multiplies by weight + weight_offset."""

    weight: Tensor  # [width]
    epsilon: float
    weight_offset: float = 0.0
    gain: float = field(init=False)  # a power of two that no factor exceeds

    def __post_init__(self) -> None:
        largest = float((self.weight.float() + self.weight_offset).abs().max())
        self.gain = 2.0 ** math.frexp(largest)[1]


@dataclass(slots=True)
class DeferredNorm:
    """Stands for the RMSNorm of `hidden`. Only fused_gemv() and expert_gemv() can take it."""

    hidden: Tensor  # [..., width], the producer's result plus the residual
    scaled: Tensor  # [..., width], hidden times the norm's weight, divided by its gain
    squares: Tensor  # float32 [rows, square_count rounded up to 4], partial sums of hidden^2
    square_count: int
    norm: NormWeights

    def consumer_arguments(self, with_hidden: bool, with_squares: bool) -> dict[str, Any]:
        """A 16-bit GEMV sums the squares of `hidden` itself, and the others add up `squares`."""
        arguments = {"x": self.scaled, "norm_gain": self.norm.gain, "epsilon": self.norm.epsilon}
        if with_hidden:
            arguments["hidden"] = self.hidden
        if with_squares:
            arguments |= {"squares": self.squares, "square_count": self.square_count}
        return arguments


def values_of(x: Tensor | DeferredNorm) -> Tensor:
    """Returns the tensor that a GEMV multiplies."""
    return x.scaled if isinstance(x, DeferredNorm) else x


def produce(
    out: Tensor, residual: Tensor, norm: NormWeights, group_outputs: int
) -> tuple[DeferredNorm, dict[str, Any]]:
    """Returns the norm of `out` + `residual`, and the arguments that make a kernel compute it.

    That kernel's work-groups have `group_outputs` output channels each. It leaves the sum in `out`.
    """
    width = out.shape[-1]
    if residual.shape != out.shape or norm.weight.shape != (width,):
        raise ValueError(
            f"A residual of {list(residual.shape)} and a norm of {list(norm.weight.shape)} do not "
            f"fit a result of {list(out.shape)}."
        )
    count = ceil_div(width, min(group_outputs, current_device().manifest.subgroup_size))
    squares = out.new_empty((out.numel() // width, count + -count % 4), dtype=torch.float32)
    deferred = DeferredNorm(out, out.new_empty(out.shape), squares, count, norm)
    return deferred, {
        "residual": packed_rows(residual),
        "norm_weight": norm.weight.contiguous(),
        "scaled_out": deferred.scaled,
        "squares_out": squares,
        "squares_pitch": squares.shape[1],
        "weight_scale": 1 / norm.gain,
        "weight_shift": norm.weight_offset / norm.gain,
    }
