"""Copies many ranges of bytes in one launch. See csrc/runner/copy_ranges.hpp."""

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.ops.launch_geometry import ceil_div
from vllm_arc.ops.row_launch import launch_groups


def copy_ranges(ranges: Tensor) -> None:
    """Queues the copies that `ranges` lists, which must not overlap.

    It is uint64 [count, 3] on the host: each destination's address, its source's, and the bytes.
    The addresses are in the device's memory or in pinned host memory.
    """
    if not len(ranges):
        return
    device = current_device()
    part_bytes = device.manifest.kernels["copy_ranges"].constants["part_bytes"]
    parts = ceil_div(int(ranges.view(torch.int64)[:, 2].max()), part_bytes)
    # A copy from pageable memory would wait for the steps that are queued.
    staged = torch.empty(ranges.shape, dtype=torch.uint64, pin_memory=device.is_gpu).copy_(ranges)
    on_device = staged.to(device.torch_device, non_blocking=True)
    launch_groups("copy_ranges", len(ranges) * parts, ranges=on_device, parts=parts)
