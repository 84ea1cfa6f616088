"""A GPU driven through torch's device module. Nothing here is particular to Intel's."""

import contextlib
import functools
import gc
import logging
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch

from vllm_arc.device.base import Device
from vllm_arc.device.cards import OFFERED_SHARE, kept_free
from vllm_arc.device.errors import DeviceError
from vllm_arc.device.gpu_graph import GpuGraph, GpuLaunchList, SyclGraph
from vllm_arc.device.graphs import Graph
from vllm_arc.device.memory_pool import MemoryPool, storage_at

logger = logging.getLogger(f"vllm.{__name__}")

# The memory that the driver and the desktop are assumed to hold, when the driver does not say.
_UNSEEN_BYTES = 1 << 30
_ALL_FREE = "it reports all of it, as i915 does to a process without CAP_PERFMON"


class GpuDevice(Device):
    """A GPU, through the torch module that `torch_type` names."""

    is_gpu = True
    _has_warned = False
    _own_share: ClassVar[float | None] = None  # the limit that limit_memory() set last
    _mapped: ClassVar[list[torch.Tensor]] = []  # host memory that must outlive the driver's mapping

    @functools.cached_property
    def _index(self) -> int:
        return self.in_order_of_preference()[0]

    @property
    def api(self) -> Any:
        """Returns torch's module for this device, such as torch.xpu."""
        return getattr(torch, self.torch_type)

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.torch_type, self._index)

    def in_order_of_preference(self) -> list[int]:
        return list(range(self.api.device_count()))

    def select(self, index: int) -> None:
        if not 0 <= index < (count := self.api.device_count()):
            raise DeviceError(f"GPU {index} was asked for, but torch sees only {count}.")
        if index != self._index:
            vars(self).pop("card", None)
        self._index = index
        self.api.set_device(index)

    def on_a_side_stream(self) -> contextlib.AbstractContextManager[object]:
        self.api.set_device(self._index)
        return self.api.stream(self.api.Stream())

    def synchronize(self) -> None:
        self.api.synchronize(self._index)

    def synchronize_stream(self) -> None:
        self.api.current_stream(self._index).synchronize()

    @property
    def uuid(self) -> str:
        return str(self.api.get_device_properties(self._index).uuid)

    def _map(self, address: int, size: int) -> int:
        """Has the driver map those bytes of host memory, and returns their address on the card."""
        raise NotImplementedError

    def map_host_memory(self, memory: torch.Tensor) -> torch.Tensor:
        address = self._map(memory.data_ptr(), memory.nbytes)
        self._mapped.append(memory)
        storage = storage_at(address, memory.nbytes, self.torch_device)
        empty = torch.empty(0, dtype=torch.uint8, device=self.torch_device)
        return empty.set_(storage, 0, memory.shape, memory.stride())

    def seed(self, seed: int) -> None:
        self.api.manual_seed_all(seed)

    def total_memory(self) -> int:
        return self.api.get_device_properties(self._index).total_memory

    def allocated_memory(self) -> int:
        return self.api.memory_allocated(self._index)

    def reserved_memory(self) -> int:
        return self.api.memory_reserved(self._index)

    def release_cached_memory(self) -> None:
        self.api.empty_cache()

    def peak_memory(self) -> int:
        return self.api.max_memory_reserved(self._index)

    def _reported_free_memory(self) -> int | str:
        """Returns the free bytes that the driver reports, or why its answer is of no use."""
        try:
            free, total = self.api.mem_get_info(self._index)
        except RuntimeError as error:
            return str(error)
        if free >= total:
            return _ALL_FREE
        return free or "it reports none"

    def known_free_memory(self) -> int | None:
        is_known = self.is_integrated or isinstance(self._reported_free_memory(), int)
        return self.free_memory() if is_known else None

    def max_free_memory(self) -> int:
        if isinstance(self._reported_free_memory(), int):
            return self.free_memory()
        return self.total_memory() - self.api.memory_reserved(self._index)

    def free_memory(self) -> int:
        if isinstance(answer := self._reported_free_memory(), int):
            return answer
        total, reserved = self.total_memory(), self.api.memory_reserved(self._index)
        estimate = total - reserved - _UNSEEN_BYTES
        # SYCL clips the free memory to the total, so an idle card may honestly give that answer.
        may_be_idle = answer == _ALL_FREE and reserved < total / OFFERED_SHARE - total
        if self._has_warned or may_be_idle:
            return estimate
        self._has_warned = True
        logger.warning(
            "The driver does not tell how much memory is free (%s). Assuming %.1f GiB; if other "
            "programs use the GPU, set --kv-cache-memory-bytes.",
            answer,
            estimate / 2**30,
        )
        return estimate

    def limit_memory(self) -> None:
        """Limits torch's allocator to the free memory, unless the user has set a lower limit.

        Intel's driver grants more memory than there is, and loses the device when that is used.
        """
        total = self.api.get_device_properties(self._index).total_memory
        for_the_driver = self.total_memory() // 100
        usable = self.api.memory_reserved(self._index) + self.max_free_memory() - for_the_driver
        share, before = min(max(usable, 1) / total, 1.0), self._memory_share()
        if share < before or before == self._own_share:
            self.api.set_per_process_memory_fraction(share, self._index)
            GpuDevice._own_share = self._memory_share()

    def _memory_share(self) -> float:
        return self.api.get_per_process_memory_fraction(self._index)

    def kv_cache_budget(
        self, share: float, min_bytes: int, largest_step: Callable[[], None]
    ) -> int:
        self.api.empty_cache()
        self.api.reset_peak_memory_stats(self._index)
        largest_step()
        self.synchronize()
        peak = self.api.max_memory_reserved(self._index)
        self.api.empty_cache()
        transient = self.step_bytes = peak - self.api.memory_reserved(self._index)
        total = self.total_memory()
        return min(int(total * share) - peak, self.free_memory() - transient - kept_free(total))

    def _graph_maker(self, kind: str) -> Callable[[bool], Graph]:
        pool = MemoryPool(self.torch_type, self._index)
        if kind == "native":
            new_piece = getattr(self.api, f"{self.torch_type.upper()}Graph")
            return lambda piecewise: GpuGraph(piecewise, new_piece, pool.id, pool.abandon)
        graph_class = {"sycl": SyclGraph, "list": GpuLaunchList}[kind]
        return lambda piecewise: graph_class(
            piecewise, self._launcher(), self._queue_getter(), pool
        )

    @contextlib.contextmanager
    def capturing(self, kind: str | None = None) -> Iterator[Callable[[bool], Graph]]:
        new_graph = self._graph_maker(kind or self.graphs_to_try()[0])
        self.synchronize()
        # Collecting an old graph would call the driver in the middle of a capture.
        collecting = gc.isenabled()
        gc.disable()
        try:
            with self.api.stream(self.api.Stream()):
                yield new_graph
        finally:
            if collecting:
                gc.enable()
            self.synchronize()

    def _queue_getter(self) -> Callable[[], int]:
        # This gives current_stream().sycl_queue without making a Stream object for every launch.
        raw_stream = getattr(torch._C, f"_{self.torch_type}_getCurrentRawStream")
        return functools.partial(raw_stream, self._index)
