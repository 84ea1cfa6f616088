"""Brings weights of several formats to one that holds the values of them all."""

from collections.abc import Collection

import torch
from torch import Tensor

from vllm_arc.ops import reference
from vllm_arc.ops.weight_formats import INT4, INT8, QuantizedWeight, WeightFormat

# A format and the kernels' group size. None stands for 16 bits.
Kind = tuple[WeightFormat, int] | None


def kind_of(weight: Tensor | QuantizedWeight) -> Kind:
    return (
        (weight.format, weight.kernel_group_size) if isinstance(weight, QuantizedWeight) else None
    )


def common_kind(kinds: Collection[Kind]) -> Kind:
    """Returns a kind that holds all of `kinds`. Int4 and int8 keep their exact values in the
    widest format and the smallest group size among them. Any other mix is rounded to 16 bits, as
    its GEMM would round it."""
    integers = [kind for kind in kinds if kind and kind[0] in (INT4, INT8)]
    if len(integers) < len(kinds):
        return None
    widest = max(
        (weight_format for weight_format, _ in integers),
        key=lambda weight_format: weight_format.bits,
    )
    return widest, min(size for _, size in integers)


def widen(weight: Tensor | QuantizedWeight, kind: Kind) -> Tensor | QuantizedWeight:
    """Converts a weight [n, k] to `kind`, which common_kind() gave for a set with its own kind."""
    if isinstance(weight, Tensor):
        return weight
    if kind is None:
        return reference.dequantize(weight)
    (weight_format, size), codes = kind, weight.codes
    groups = torch.arange(0, codes.shape[1], size, device=codes.device) // weight.group_size
    if weight.zeros is not None:
        return QuantizedWeight(
            weight_format, codes, weight.scales[:, groups], size, weight.zeros[:, groups]
        )
    codes = codes + (weight_format.zero_code - weight.format.zero_code)
    return QuantizedWeight(weight_format, codes, weight.scales[:, groups], size)
