"""The reference of a sum over ranks."""

import functools

import torch


def sum_of_ranks(parts: torch.Tensor) -> torch.Tensor:
    """Adds `parts` [ranks, ...] in float32, in the order of the ranks, and rounds the sum once."""
    return functools.reduce(torch.add, parts.float()).to(parts.dtype)
