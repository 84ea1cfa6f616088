"""Grouped act-order (`desc_act`), in which `g_idx` gives each column of a weight its group.

The kernels need a group's columns side by side. So the columns are sorted once, while loading, and
the activations are gathered into the same order before each GEMM.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_arc.ops.gather_columns import gather_columns
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.weight_formats import QuantizedWeight
from vllm_arc.quantization.weights import Plain, Weight, pack_parts


class Reordered(NamedTuple):
    weight: QuantizedWeight
    order: Tensor  # int32: for each column of the weight, that of the activations, or -1


def sort_columns(
    weight: Plain,
    groups: Tensor,  # [k]: each column's group
    start: int,
    end: int,
) -> Reordered:
    """Returns the columns [start, end) of a weight [n, k], sorted by their groups.

    A tensor parallel rank has an uneven part of each group, which is then padded to whole groups of
    the kernels. The padding meets activations of zero.
    """
    if not (isinstance(weight, QuantizedWeight) and weight.format.is_integer):
        raise ValueError("it has a g_idx, but no grouped integer weight")
    count, k = weight.scales.shape[1], weight.codes.shape[1]
    if groups.shape != (k,) or not 0 <= groups.min() <= groups.max() < count:
        raise ValueError(f"its g_idx does not put {k} columns into {count} groups")
    own, columns = groups[start:end].long().sort(stable=True)
    sizes = own.bincount(minlength=count)

    def runs(size: int) -> Tensor:
        return (sizes + size - 1) // size

    def stored_bits(size: int) -> int:
        return int(runs(size).sum()) * (weight.format.bits * size + 16)

    size = min(weight.format.group_sizes, key=stored_bits)
    padding = runs(size) * size - sizes
    places = torch.arange(len(own), device=own.device) + (padding.cumsum(0) - padding)[own]
    sources = torch.repeat_interleave(runs(size))  # each new group's old one
    order = own.new_full((size * len(sources),), -1).index_copy_(0, places, columns)
    zeros = None if weight.zeros is None else weight.zeros[:, sources]
    codes = weight.codes[:, start + order.clamp(min=0)]
    return Reordered(
        QuantizedWeight(weight.format, codes, weight.scales[:, sources], size, zeros), order.int()
    )


def _gathering(weight: Weight, order: Tensor, dtype: torch.dtype) -> Weight:
    def gemm(x: Tensor, *rest: Any) -> Tensor:
        return weight.multiply(gather_columns(x, order), *rest)

    names = [*weight.kernel_names, instance_name("gather_columns", dtype)]
    return replace(weight, label=f"{weight.label} act-order", multiply=gemm, kernel_names=names)


def _order(part: Plain | Reordered) -> list[int] | None:
    return part.order.tolist() if isinstance(part, Reordered) else None


def pack(parts: Sequence[Plain | Reordered], dtype: torch.dtype) -> list[Weight]:
    """Packs the parts of a fused layer. They share their input and so, usually, their order."""
    packed = []
    for order, neighbours in groupby(parts, _order):
        alike: list[Any] = list(neighbours)
        if order is None:
            packed += pack_parts(alike, dtype)
        else:
            weights = pack_parts([part.weight for part in alike], dtype)
            packed += [_gathering(weight, alike[0].order, dtype) for weight in weights]
    return packed
