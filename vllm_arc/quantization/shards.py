"""Cuts out a tensor parallel rank's part of a weight, in plain form, whatever its format."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vllm_arc.ops.launch_geometry import ceil_div
from vllm_arc.ops.weight_formats import INT4, QuantizedWeight
from vllm_arc.quantization.readers import W8A8
from vllm_arc.quantization.weights import Plain


def rows(part: Plain, chosen: slice | Tensor) -> Plain:
    """Returns the chosen rows (outputs) of a weight [n, k]."""
    if isinstance(part, Tensor):
        return part[chosen]
    names = ("values", "scales") if isinstance(part, W8A8) else ("codes", "scales", "zeros")
    tensors: dict[str, Any] = {name: getattr(part, name) for name in names}
    return replace(part, **{name: t[chosen] for name, t in tensors.items() if t is not None})


def first_column(part: Plain, start: int) -> int:
    """Returns where columns() must begin in order to include `start`. A grouped weight can be cut
    only at a multiple of its format's smallest group size."""
    if not isinstance(part, QuantizedWeight) or part.scales.shape[1] == 1:
        return start
    return start - start % part.format.group_sizes[-1]


def columns(part: Plain, start: int, end: int) -> Plain:
    """Returns the columns [start, end) of a weight [n, k]. A cut inside a group makes the groups
    smaller, and repeats their scales."""
    if isinstance(part, Tensor):
        return part[:, start:end]
    if isinstance(part, W8A8):
        return replace(part, values=part.values[:, start:end])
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
