"""A GPU driven through torch's device module. Nothing here is particular to Intel's."""

import contextlib
import functools
import gc
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from vllm_arc.device.base import Device
from vllm_arc.device.errors import DeviceError
from vllm_arc.device.gpu_graph import GpuGraph
from vllm_arc.device.graphs import Graph

logger = logging.getLogger(f"vllm.{__name__}")

# Taken as used by the driver and the desktop, when the driver does not say.
_UNSEEN_BYTES = 1 << 30


class GpuDevice(Device):
    is_gpu = True
    _has_warned = False

    @functools.cached_property
    def _index(self) -> int:
        return self.in_order_of_preference()[0]

    @property
    def api(self) -> Any:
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

    def seed(self, seed: int) -> None:
        self.api.manual_seed_all(seed)

    def total_memory(self) -> int:
        return self.api.get_device_properties(self._index).total_memory

    def allocated_memory(self) -> int:
        return self.api.memory_allocated(self._index)

    def peak_memory(self) -> int:
        return self.api.max_memory_reserved(self._index)

    def free_memory(self) -> int:
        try:
            if free := self.api.mem_get_info(self._index)[0]:
                return free
            problem = "it reports none"
        except RuntimeError as error:
            problem = str(error)
        estimate = self.total_memory() - self.api.memory_reserved(self._index) - _UNSEEN_BYTES
        if self._has_warned:
            return estimate
        self._has_warned = True
        logger.warning(
            "The driver does not tell how much memory is free (%s). Assuming %.1f GiB; if other "
            "programs use the GPU, set --kv-cache-memory-bytes.",
            problem,
            estimate / 2**30,
        )
        return estimate

    def kv_cache_budget(self, share: float, least: int, largest_step: Callable[[], None]) -> int:
        self.api.empty_cache()
        self.api.reset_peak_memory_stats(self._index)
        largest_step()
        self.synchronize()
        peak = self.api.max_memory_reserved(self._index)
        self.api.empty_cache()
        transient = peak - self.api.memory_reserved(self._index)
        total = self.total_memory()
        return min(int(total * share) - peak, self.free_memory() - transient - total // 50)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Callable[[bool], Graph]]:
        new_piece = getattr(self.api, f"{self.torch_type.upper()}Graph")
        pool = self.api.graph_pool_handle()
        self.synchronize()
        # Collecting an old graph would call the driver in the middle of a capture.
        collecting = gc.isenabled()
        gc.disable()
        try:
            with self.api.stream(self.api.Stream()):
                yield lambda piecewise: GpuGraph(piecewise, new_piece, pool)
        finally:
            if collecting:
                gc.enable()
            self.synchronize()

    def _queue_getter(self) -> Callable[[], int]:
        # The value of current_stream().sycl_queue, without making a Stream for every launch.
        raw_stream = getattr(torch._C, f"_{self.torch_type}_getCurrentRawStream")
        return functools.partial(raw_stream, self._index)
