"""Pinned host memory, as tensors of the device.

Kernels reach such memory over the bus, at the address that the host has for it. So a tensor that
claims to be on the device works in every op and every graph, and takes none of the card's memory.
"""

import weakref

import torch
from torch import Tensor

from vllm_arc.device import DeviceError, current_device
from vllm_arc.device.memory_pool import storage_at

_SLAB_BYTES = 1 << 30  # a driver may limit the size of one allocation

# What keeps each storage's memory allocated.
_owners: "weakref.WeakKeyDictionary[torch.UntypedStorage, object]" = weakref.WeakKeyDictionary()


def empty(size: int) -> Tensor:
    """Returns uint8 [size]. Its storage cannot be resized, so sleep mode leaves it in place."""
    device = current_device()
    try:
        owner = device.pin(size)
    except MemoryError:
        raise DeviceError(
            f"The driver could not pin another {size / 2**30:.2f} GiB of host RAM. Close other "
            "programs, or offload less."
        ) from None
    where = device.torch_device
    storage = storage_at(owner.data_ptr(), size, where)
    tensor = torch.empty(0, dtype=torch.uint8, device=where).set_(storage)
    _owners[tensor.untyped_storage()] = owner
    return tensor


def slabs(rows: int, size: int) -> list[Tensor]:
    """Returns `rows` rows of `size` bytes in all, as a few tensors [some rows, size]."""
    most = max(_SLAB_BYTES // size, 1)
    return [empty(min(most, rows - first) * size).view(-1, size) for first in range(0, rows, most)]


def copy_of(tensor: Tensor) -> Tensor:
    """Returns a contiguous copy of `tensor` in pinned host memory."""
    return empty(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)


def holds(tensor: Tensor) -> bool:
    """Returns whether `tensor` is in memory from this module."""
    return tensor.untyped_storage() in _owners
