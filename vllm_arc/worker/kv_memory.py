"""Allocates the KV cache in several pieces, where vLLM would make one allocation.

An A770 refuses any allocation of 4 GiB or more. A B70's driver has been reported to refuse 16 GiB
on a host with little RAM, although it declares no limit.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from vllm_arc.device import DeviceError, current_device


def _extent(view: Tensor) -> tuple[int, int]:
    """Returns the range of bytes that a view spans in its storage, with its last page's padding."""
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    begin, length = int(view.storage_offset()), max(last + 1, len(view) * view.stride(0))
    return begin * view.element_size(), (begin + length) * view.element_size()


def materialize(planned: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns real tensors for `planned`, the layers' views of one buffer on the meta device.

    Views that overlap there, as those of different cache groups do, overlap in the same way here.
    """
    device = current_device()
    regions: list[list[int]] = []
    for begin, end in sorted(map(_extent, planned.values())):
        if regions and begin < regions[-1][1]:
            regions[-1][1] = max(regions[-1][1], end)
        else:
            regions.append([begin, end])
    largest = max((end - begin for begin, end in regions), default=0)  # an encoder has no cache
    if device.largest_allocation and largest > device.largest_allocation:
        raise DeviceError(
            f"The KV cache needs {largest / 2**30:.1f} GiB in one piece, but {device.card.name} "
            "allocates under 4 GiB at once. Lower --kv-cache-memory-bytes, and leave "
            "VLLM_KV_CACHE_LAYOUT unset."
        )
    caches = {}
    for begin, end in regions:
        memory = torch.zeros(end - begin, dtype=torch.int8, device=device.torch_device)
        for name, view in planned.items():
            if begin <= (start := _extent(view)[0]) < end:
                offset = (start - begin) // view.element_size()
                caches[name] = memory.view(view.dtype).as_strided(view.shape, view.stride(), offset)
    return {name: caches[name] for name in planned}
