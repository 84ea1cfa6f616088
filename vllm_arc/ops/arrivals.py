"""The counters with which a kernel finds the last of several work-groups (csrc/xe/arrival.hpp)."""

import functools

import torch

from vllm_arc.device.base import Device

MAX_COUNTERS = 1 << 18


@functools.cache
def arrival_counters(device: Device) -> torch.Tensor:
    """Returns int32 [MAX_COUNTERS] zeros. Each launch leaves them zero, so all launches share them.

    The first call allocates them, and must not be captured in a graph.
    """
    return torch.zeros(MAX_COUNTERS, dtype=torch.int32, device=device.torch_device)
