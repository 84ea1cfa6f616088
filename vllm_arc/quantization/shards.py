"""Cuts out a tensor parallel rank's part of a weight, in plain form, whatever its format."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from vllm_arc.ops.launch_geometry import K_TILE_SIZE, ceil_div
from vllm_arc.ops.weight_formats import INT4, QuantizedWeight
from vllm_arc.quantization.readers import W8A8
from vllm_arc.quantization.weights import Plain


def rows(part: Plain, chosen: slice | Tensor) -> Plain:
    """Returns the chosen rows (outputs) of a weight [n, k]."""
    if isinstance(part, Tensor):
        return part[chosen]
    if isinstance(part, W8A8):
        return replace(part, values=part.values[chosen], scales=part.scales[chosen])
    return part.map(lambda tensor: tensor[chosen])


def first_column(part: Plain, start: int) -> int:
    """Returns where columns() must begin in order to include `start`. A grouped weight can be cut
    only at a multiple of its format's `column_unit`."""
    if not isinstance(part, QuantizedWeight):
        return start
    by_channel = part.scales.shape[1] == 1 and not part.format.coding
    return start if by_channel else start - start % part.format.column_unit


def _with_columns(part: QuantizedWeight, codes: Tensor, chosen: Tensor) -> QuantizedWeight:
    """Returns the weight of these codes, which are the `chosen` columns of `part`."""
    tensors = {
        name: tensor[:, chosen[::size] // size]
        for name, tensor in part.tensors.items()
        if name != "codes" and (size := K_TILE_SIZE if name == "block_scales" else part.group_size)
    }
    return QuantizedWeight(part.format, codes, group_size=part.group_size, **tensors)


def gather_columns(part: Tensor | QuantizedWeight, chosen: Tensor) -> Tensor | QuantizedWeight:
    """Returns the `chosen` columns of a weight [n, k]. They must keep together, and in order, the
    columns that share a scale."""
    if isinstance(part, Tensor):
        return part[:, chosen.to(part.device)]
    unit = max(part.format.column_unit, part.group_size)
    places = torch.arange(len(chosen), device=chosen.device)
    if not torch.equal(chosen, chosen[places // unit * unit] // unit * unit + places % unit):
        raise ValueError(f"its {part.format.name} columns can only be moved in runs of {unit}")
    chosen = chosen.to(part.codes.device)
    return _with_columns(part, part.codes[:, chosen], chosen)


def columns(part: Plain, start: int, end: int) -> Plain:
    """Returns the columns [start, end) of a weight [n, k]. A cut inside a group makes the groups
    smaller, and repeats their scales."""
    if isinstance(part, Tensor):
        return part[:, start:end]
    if isinstance(part, W8A8):
        return replace(part, values=part.values[:, start:end])
    if part.format.coding:
        chosen = torch.arange(start, end, device=part.codes.device)
        return _with_columns(part, part.codes[:, start:end], chosen)
    size = end - start if part.scales.shape[1] == 1 else math.gcd(part.group_size, start)
    firsts = start + size * torch.arange(ceil_div(end - start, size), device=part.codes.device)
    groups = firsts // part.group_size
    zeros = None if part.zeros is None else part.zeros[:, groups]
    return QuantizedWeight(
        part.format, part.codes[:, start:end], part.scales[:, groups], size, zeros
    )


def expert_span(width: int, rank: int, ranks: int) -> tuple[int, int]:
    """Returns a rank's (start, end) in an expert's intermediate size. The shares may be unequal, so
    that each is made of whole groups."""
    unit = next((size for size in INT4.group_sizes if ceil_div(width, size) >= ranks), 1)
    start, end = (ceil_div(ceil_div(width, unit) * r, ranks) * unit for r in (rank, rank + 1))
    return start, min(end, width)
