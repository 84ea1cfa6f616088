"""Self-test problems for the kernels of host staging. One card plays every rank in turn."""

import torch
from torch import Tensor

from vllm_arc.ops import reference
from vllm_arc.ops.staging import Norm, Slots
from vllm_arc.selftest.problems.operands import Pairs, randn, to_device


def _published(parts: Tensor) -> tuple[Slots, Tensor]:
    """Returns the last rank's slots and part, after all have published `parts` [ranks, ...]."""
    flags = to_device(torch.zeros(len(parts), 2, dtype=torch.int32))
    data = to_device(torch.zeros(2, len(parts), 1 << 14, dtype=torch.uint8))
    for rank, part in enumerate(map(to_device, parts)):
        (slots := Slots(flags, data, rank)).publish(part, polls=int(rank == len(parts) - 1))
    return slots, part


def collectives(dtype: torch.dtype) -> Pairs:
    parts = randn(dtype, 3, 3, 1160)
    (slots, x), total = _published(parts), reference.sum_of_ranks(parts)
    slots.gather(gathered := x.new_empty(3, x.numel()), x)
    yield gathered, parts.flatten(1)
    slots.sum(out := torch.empty_like(x), x)
    yield out, total
    if dtype != torch.float32:
        residual, weight = randn(dtype, 3, 1160), randn(dtype, 1160)
        normed, summed = torch.empty_like(x), torch.empty_like(x)
        slots.sum(normed, x, Norm(to_device(weight), 1e-5), to_device(residual), summed)
        expected = reference.add_rms_norm(total, residual, weight, 1e-5)
        yield from zip((normed, summed), expected, strict=True)
