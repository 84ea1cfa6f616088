"""Experts in host memory, with the most recently used ones on the device: csrc/moe/offload.hpp."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.ops import launch_geometry


def _host_records(count: int, size: int) -> Iterator[Tensor]:
    """torch rounds pinned allocations up to a power of two, so ask for just under such sizes."""
    while count:
        some = max(min(1 << (count * size).bit_length() - 1, 1 << 30) // size, 1)
        yield from torch.empty(
            (some, size), dtype=torch.uint8, device="cpu", pin_memory=current_device().is_gpu
        )
        count -= some


class OffloadedExperts:
    def __init__(self, records: Iterable[Tensor], count: int, size: int, resident: int) -> None:
        where, resident = current_device().torch_device, min(resident, count)
        self._on_host = list(_host_records(count, size))
        # At first the slots hold the first experts.
        self.slots = torch.empty((resident, size), dtype=torch.uint8, device=where)
        for index, (stored, record) in enumerate(zip(self._on_host, records, strict=True)):
            stored.copy_(record)
            if index < resident:
                self.slots[index] = record
        addresses = [record.data_ptr() for record in self._on_host]
        self._sources = torch.tensor(addresses, dtype=torch.uint64, device="cpu").to(where)
        self.holder = torch.arange(resident, dtype=torch.int32, device=where)
        self._slot_of = torch.cat([self.holder, self.holder.new_full((count - resident,), -1)])
        self._last_used = torch.zeros(count + 1, dtype=torch.int64, device=where)

    @property
    def max_spare_bytes(self) -> int:
        return (len(self._on_host) - len(self.slots)) * self.slots.shape[1]

    def fetch(self, topk_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Brings the chosen experts to the device. Gives their addresses by expert, and the spare
        room that some of those point into, which must be held for as long as they are used."""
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
