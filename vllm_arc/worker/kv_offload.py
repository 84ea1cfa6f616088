"""The host tier of --kv-offloading-size. vLLM's connector decides what is stored and loaded.

vLLM's own tier copies with its CUDA extension, on streams of its own. Here each transfer is one
launch on the model's in-order queue. Whatever is queued later sees its result, so a transfer counts
as finished once it is queued, and there is no event to wait for.
"""

from typing import Any

import numpy as np
import torch
from vllm.distributed import get_pp_group
from vllm.logger import init_logger
from vllm.v1.kv_offload.base import DevicePointers, OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from vllm_arc.device import host_memory, pinned_memory
from vllm_arc.ops.copy_ranges import copy_ranges

logger = init_logger(f"vllm.{__name__}")


class HostPages(OffloadingWorker):
    """Holds `count` chunks of `size` bytes. Each takes a page of every layer of a cache group."""

    def __init__(self, count: int, size: int, kv_cache: torch.UntypedStorage) -> None:
        self._kv_cache = kv_cache
        self._size, self._slabs = size, pinned_memory.slabs(count, size)
        starts = [s.data_ptr() + size * np.arange(len(s), dtype=np.uint64) for s in self._slabs]
        self._addresses = np.concatenate(starts)
        self._finished: list[TransferResult] = []

    def _on_host(self, pages: DevicePointers, chunks: np.ndarray) -> np.ndarray:
        """Returns the host's address for each of `pages`, which go by group, layer and block."""
        addresses, done = np.empty_like(pages.ptrs), 0
        for blocks, layers in zip(
            pages.group_block_counts, pages.group_data_ref_counts, strict=True
        ):
            own = slice(done, done + layers * blocks)
            sizes = pages.sizes[own].reshape(layers, blocks)
            ends = sizes.cumsum(0)
            if (ends > self._size).any():
                raise RuntimeError(f"A block of the KV cache exceeds its {self._size} host bytes.")
            addresses[own] = (self._addresses[chunks[:blocks]] + ends - sizes).ravel()
            chunks, done = chunks[blocks:], own.stop
        return addresses

    def _copy(self, job_id: int, to: np.ndarray, source: np.ndarray, sizes: np.ndarray) -> bool:
        if self._kv_cache.nbytes():  # or else the engine sleeps, and has abandoned this job
            copy_ranges(torch.from_numpy(np.stack([to, source, sizes], axis=1)))
        self._finished.append(TransferResult(job_id, success=True))
        return True

    def submit_store(self, job_id: int, device_ptrs: DevicePointers, dst_spec: Any) -> bool:
        on_host = self._on_host(device_ptrs, dst_spec.chunk_ids)
        return self._copy(job_id, on_host, device_ptrs.ptrs, device_ptrs.sizes)

    def submit_load(
        self, job_id: int, src_spec: Any, device_ptrs: DevicePointers, expedited: bool = False
    ) -> bool:
        on_host = self._on_host(device_ptrs, src_spec.chunk_ids)
        return self._copy(job_id, device_ptrs.ptrs, on_host, device_ptrs.sizes)

    def get_finished(self) -> list[TransferResult]:
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids: set[int]) -> None:
        """Returns at once, since the queue keeps the order."""

    def shutdown(self) -> None:
        self._slabs.clear()


class ArcOffloadingSpec(CPUOffloadingSpec):
    """vLLM's bookkeeping of the host tier, with our copies."""

    def get_worker(self, kv_caches: Any) -> OffloadingWorker:
        size = self.kv_bytes_per_chunk // self.config.parallel.world_size // 16 * 16
        # The scheduler counts the chunks by the first stage's layers, and another may have more.
        count = get_pp_group().broadcast_object(self.num_chunks)
        if not count:
            raise ValueError(
                "--kv-offloading-size has no room for one block of this model's KV cache, which "
                f"takes {self.kv_bytes_per_chunk / 2**30:.3g} GiB. Raise it."
            )
        if (wanted := count * size) > (ram := host_memory.available()):
            raise ValueError(
                f"--kv-offloading-size needs {wanted / 2**30:.1f} GiB of RAM for this card, but "
                f"only {ram / 2**30:.1f} GiB is available beside the model. Lower it."
            )
        logger.info(
            "Prefixes are also kept in host RAM: %.2f GiB, for about %d tokens",
            wanted / 2**30,
            self.cpu_info.cpu_kv_cache_size_tokens or 0,
        )
        return HostPages(count, size, kv_caches.tensors[0].tensor.untyped_storage())
