"""The memory of captured steps, as a private pool of torch's caching allocator.

A tensor that is freed during a capture goes back to the pool, where only a later capture can take
it. So its address stays valid for replays, and the graphs share their activations.
"""

import contextlib
import weakref
from functools import partial

import torch


def signed(address: int) -> int:
    """Returns an address as the int64 that torch takes. An Intel GPU's can exceed 2^63."""
    return address - (address >> 63 << 64)


def storage_at(address: int, size: int, device: torch.device) -> torch.types.Storage:
    """Returns a storage over `size` bytes that someone else keeps allocated."""
    return torch._C._construct_storage_from_data_pointer(signed(address), device, size)


def unowned(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor at the same address that does not keep the memory allocated.

    Holding the tensor itself would keep every layer's activations, for every bucket.
    """
    storage = tensor.untyped_storage()
    alias = storage_at(storage.data_ptr(), storage.nbytes(), tensor.device)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(alias, *layout)


class MemoryPool:
    """A private pool of torch's allocator.

    torch's MemPool wraps the same calls, but cannot clean up after a failed capture.
    """

    def __init__(self, torch_type: str, index: int) -> None:
        self._api, self._index = getattr(torch, torch_type), index
        self.id = self._api.graph_pool_handle()
        self._begin, self.end, self._release = (
            partial(getattr(torch._C, f"_{torch_type}_{name}"), index, self.id)
            for name in ("beginAllocateCurrentThreadToPool", "endAllocateToPool", "releasePool")
        )

    def begin(self) -> None:
        """Makes this thread allocate from the pool until end().

        The pool's memory stays reserved as long as this object lives.
        """
        self._begin()
        release = weakref.finalize(self, self._release)
        release.atexit = False

    def abandon(self) -> None:
        """Cleans up after one of torch's graphs has failed in its capture.

        Otherwise the graph's claim on the pool would keep the allocator from ever freeing memory,
        and the random generator would stay in capture mode.
        """
        with contextlib.suppress(RuntimeError):  # the graph has ended its claim already
            self.end()
            self._release()
        generator = self._api.default_generators[self._index]
        generator.graphsafe_set_state(generator.clone_state())
