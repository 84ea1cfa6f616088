"""Brings weights of several formats to one that holds the values of them all."""

from collections.abc import Collection

import torch
from torch import Tensor

from vllm_arc.ops import reference
from vllm_arc.ops.weight_formats import QuantizedWeight, WeightFormat

# A format and the kernels' group size. None stands for 16 bits.
Kind = tuple[WeightFormat, int] | None


def kind_of(weight: Tensor | QuantizedWeight) -> Kind:
    return (
        (weight.format, weight.kernel_group_size) if isinstance(weight, QuantizedWeight) else None
    )


def common_kind(kinds: Collection[Kind]) -> Kind:
    """Integers keep their exact values in the widest format and the smallest groups among them.
    Any other mixture is rounded to 16 bits, as a product would round it."""
    integers = [kind for kind in kinds if kind and kind[0].is_integer]
    if len(integers) < len(kinds):
        return None
    widest = max((form for form, _ in integers), key=lambda form: form.bits)
    return widest, min(size for _, size in integers)


def widen(weight: Tensor | QuantizedWeight, kind: Kind) -> Tensor | QuantizedWeight:
    """`weight` is [n, k], and `kind` is what common_kind() gave for a set with its own."""
    if isinstance(weight, Tensor):
        return weight
    if kind is None:
        return reference.dequantize(weight)
    (form, size), codes = kind, weight.codes
    groups = torch.arange(0, codes.shape[1], size, device=codes.device) // weight.group_size
    if weight.zeros is not None:
        return QuantizedWeight(form, codes, weight.scales[:, groups], size, weight.zeros[:, groups])
    codes = codes + (form.zero_code - weight.format.zero_code)
    return QuantizedWeight(form, codes, weight.scales[:, groups], size)
