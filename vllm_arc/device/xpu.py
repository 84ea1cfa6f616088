"""An Intel GPU, through torch.xpu."""

import contextlib
import os
from functools import cached_property
from typing import Any

import torch

from vllm_arc.device import host_memory, level_zero
from vllm_arc.device.cards import Capabilities, Card, identify
from vllm_arc.device.errors import DeviceError
from vllm_arc.device.gpu import GpuDevice

_OR_THE_CPU = "To run the same kernels on the CPU instead, set VLLM_ARC_DEVICE=cpu."
# Just under 4 GiB, since torch rounds large allocations up to 2 MiB.
_ALLOCATION_CAP = (4 << 30) - (4 << 20)
_LEFT_FOR_THE_SYSTEM = 2 << 30


def why_unusable() -> str | None:
    """Returns why this process cannot use an Intel GPU, with the fix, or None if it can."""
    if not torch.xpu._is_compiled():
        return (
            f"No Intel GPU can be used: torch {torch.__version__} is not an xpu build. Install "
            'one with `uv pip install --torch-backend xpu --reinstall "torch==2.15.*" '
            f"torchvision`, or run `make setup` on the machine with the card. {_OR_THE_CPU}"
        )
    if not torch.xpu.is_available():
        return (
            "No Intel GPU can be used: torch finds none. Check that Intel's GPU driver "
            "(libze-intel-gpu1) and the Level Zero loader (libze1) are installed, that you may "
            "open /dev/dri/renderD* (join the group that owns it), and that ZE_AFFINITY_MASK and "
            f"ONEAPI_DEVICE_SELECTOR do not hide the card. `vllm-arc doctor` checks all of this. "
            f"{_OR_THE_CPU}"
        )
    return None


class XpuDevice(GpuDevice):
    """An Arc card or an integrated Intel GPU."""

    torch_type = "xpu"
    dist_backend = "xccl"
    tunes_itself = True
    reuse_seconds = 15  # on Battlemage, Intel's driver keeps about a tenth of the card for 10 s

    @property
    def _properties(self) -> Any:
        return torch.xpu.get_device_properties(self._index)

    def in_order_of_preference(self) -> list[int]:
        """Returns discrete cards first, the largest first, unless ZE_AFFINITY_MASK gives an order.

        An integrated GPU comes last whatever its size, since its memory is the system's.
        """
        if os.environ.get("ZE_AFFINITY_MASK", "").strip():
            return super().in_order_of_preference()
        # Until its runtime starts, torch also counts cards of generations that it will not offer.
        torch.xpu.init()
        indices = super().in_order_of_preference()
        gpus = [torch.xpu.get_device_properties(index) for index in indices]
        return sorted(
            indices, key=lambda i: (gpus[i].is_integrated_gpu, -(gpus[i].total_memory >> 30))
        )

    def mask_numbers(self) -> list[int]:
        """Asks Level Zero, because torch offers one generation of GPUs and the mask counts all."""
        indices = super().mask_numbers()
        ids = {torch.xpu.get_device_properties(index).device_id for index in indices}
        with contextlib.suppress(OSError, DeviceError):  # torch reports a broken driver better
            numbers = [gpu.number for gpu in level_zero.gpus() if gpu.device_id in ids]
            if len(numbers) == len(indices):  # or else ONEAPI_DEVICE_SELECTOR has picked some
                return numbers
        return indices

    @property
    def driver(self) -> str:
        return self._properties.driver_version

    @property
    def largest_allocation(self) -> int | None:
        battlemage = self.card.target == "xe2" and not self.is_integrated
        return None if battlemage else _ALLOCATION_CAP

    @property
    def is_integrated(self) -> bool:
        return self._properties.is_integrated_gpu

    @property
    def pci_address(self) -> str | None:
        torch.xpu.init()
        return self._launcher().describe(self._queue_getter()()).get("pci_address")

    @property
    def can_preempt(self) -> bool:
        return self.card.target == "xe2"

    @property
    def longest_spin(self) -> float:
        """Stays well under the times after which Linux resets a card.

        Those are 5 s for a job, and 640 ms for work that does not yield to other work.
        """
        return 2.0 if self.can_preempt else 0.25

    def _map(self, address: int, size: int) -> int:
        torch.xpu.init()
        context = self._launcher().level_zero_context(self._queue_getter()())
        return level_zero.map_host_memory(context, address, size)

    def supported_graphs(self) -> tuple[str, ...]:
        """Asks the queue.

        Native graphs are recorded by the driver, which can do that from Xe2 on.
        """
        torch.xpu.init()
        graph, queue = self._launcher().SyclGraph, self._queue_getter()()
        has = {"native": graph.has_native_recording(queue), "sycl": graph.is_supported(queue)}
        return (*filter(has.get, has), "list")

    def total_memory(self) -> int:
        total = super().total_memory()
        return min(total, host_memory.total()) if self.is_integrated else total

    def max_free_memory(self) -> int:
        return self.free_memory() if self.is_integrated else super().max_free_memory()

    def free_memory(self) -> int:
        if not self.is_integrated:
            return super().free_memory()
        # An integrated GPU's driver counts the page cache as used, if it answers at all.
        untaken = self.total_memory() - torch.xpu.memory_reserved(self._index)
        return max(min(untaken, host_memory.available() - _LEFT_FOR_THE_SYSTEM), 0)

    @cached_property
    def card(self) -> Card:
        gpu = self._properties
        return identify(
            Capabilities(
                device_id=gpu.device_id,
                name=gpu.name,
                engines=gpu.gpu_eu_count,
                subgroup_sizes=tuple(gpu.sub_group_sizes),
                has_dpas=gpu.has_subgroup_matrix_multiply_accumulate,
                has_2d_block_io=gpu.has_subgroup_2d_block_io,
            )
        )
