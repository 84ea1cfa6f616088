"""Keeps experts in host memory, with an LRU cache on the device. See csrc/moe/offload.hpp."""

from collections.abc import Iterable

import torch
from torch import Tensor

from vllm_arc.device import current_device, pinned_memory
from vllm_arc.ops import launch_geometry


class OffloadedExperts:
    """Holds `count` records of `size` bytes on the host, and `resident` of them on the device."""

    def __init__(self, records: Iterable[Tensor], count: int, size: int, resident: int) -> None:
        device, resident = current_device().torch_device, min(resident, count)
        self._on_host = [row for slab in pinned_memory.slabs(count, size) for row in slab]
        # At first the slots hold the first experts.
        self.slots = torch.empty((resident, size), dtype=torch.uint8, device=device)
        for index, (stored, record) in enumerate(zip(self._on_host, records, strict=True)):
            stored.copy_(record)
            if index < resident:
                self.slots[index] = record
        addresses = [record.data_ptr() for record in self._on_host]
        self._sources = torch.tensor(addresses, dtype=torch.uint64, device="cpu").to(device)
        self.holder = torch.arange(resident, dtype=torch.int32, device=device)
        self._slot_of = torch.cat([self.holder, self.holder.new_full((count - resident,), -1)])
        self._last_used = torch.zeros(count + 1, dtype=torch.int64, device=device)

    @property
    def max_spare_bytes(self) -> int:
        """The most memory that fetch() allocates, when a step uses every expert."""
        return (len(self._on_host) - len(self.slots)) * self.slots.shape[1]

    def fetch(self, topk_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Brings the chosen experts to the device, and returns their addresses [experts] and a
        spare buffer. Experts that have no slot are in that buffer, so keep it while they are in
        use."""
        device, (resident, size), count = current_device(), self.slots.shape, len(self._on_host)
        spare = self.slots.new_empty((max(min(count, topk_ids.numel()) - resident, 0), size))
        addresses = self._sources.new_empty(count)
        misses = topk_ids.new_empty(1 + count)
        threads = launch_geometry.group_threads(device.card, device.manifest.subgroup_size, 256)
        device.kernels["admit_experts"].launch(
            1,
            threads,
            addresses=addresses,
            misses=misses,
            last_used=self._last_used,
            slot_of=self._slot_of,
            holder=self.holder,
            topk_ids=topk_ids,
            slots=self.slots,
            spare=spare,
            record_bytes=size,
            pairs=topk_ids.numel(),
            experts=count,
            slot_count=resident,
        )
        device.kernels["fetch_experts"].launch(
            2 * device.card.cores,
            threads,
            addresses=addresses,
            sources=self._sources,
            misses=misses,
            record_words=size // 4,
        )
        return addresses, spare
