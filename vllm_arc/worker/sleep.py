"""vLLM's sleep mode for one worker: it hands the card's memory back, and takes it again.

vLLM remaps memory at fixed addresses with a CUDA allocator of its own. Here the tensors are freed
and allocated anew, and the graphs are captured again, which asks nothing new of a driver.

The KV cache is dropped. Everything else goes into a nameless file: in RAM at level 1, and on disk
at level 2. vLLM drops the weights at level 2, but packed ones cannot be reloaded in place.
"""

import gc
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import IO, Any

from vllm.logger import init_logger
from vllm.utils.gc_utils import freeze_gc_heap

from vllm_arc import envs
from vllm_arc.device import current_device, host_memory, watchdog
from vllm_arc.device.parking import Parked, storages_of
from vllm_arc.gguf.paths import file_of
from vllm_arc.parallel.communicator import first_problem
from vllm_arc.patches import on_demand

logger = init_logger(f"vllm.{__name__}")

WEIGHTS, KV_CACHE = "weights", "kv_cache"  # vLLM's tags; the first also covers the runner's buffers
GIB = 1 << 30
_LEFT_FOR_THE_SYSTEM = GIB // 2  # of the RAM or the disk


def _files_of(model: Any) -> dict[Path, int]:
    """Returns when each file of a local checkpoint was written. One from the hub cannot change."""
    files = [Path(path)] if (path := file_of(model.hf_config)) else Path(model.model).glob("*")
    return {file: file.stat().st_mtime_ns for file in files if file.is_file()}


class Sleep:
    """Parks the memory of `runner`. Every rank must make the same calls.

    A call returns why it failed, and has then changed nothing on any rank. It does not raise,
    because vLLM loses track of its workers' replies after an exception in several of them.
    """

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self.parked: dict[str, Parked] = {}  # by tag
        self._file: IO[bytes] | None = None  # holds the parked weights, and vanishes when dropped
        self._on_disk: IO[bytes] | None = None  # is kept, so that the weights are written only once
        self._working_bytes = 0  # what a running engine needs beside the parked storages
        self._freed_by = 0.0  # when the driver will have let go of all that was freed
        self._checkpoint, self._level = _files_of(runner.model_config), 0

    def fall_asleep(self, level: int, other_runners: Iterable[Any]) -> str | None:
        """Frees all that `other_runners`, the other engines of this process, do not share."""
        on_demand.forget_shared_rotary_tables()
        before = self._release_graphs()
        cache = storages_of(self._runner.kv_caches)
        weights = Parked(storages_of(self._runner) - cache - storages_of(*other_runners))
        if problem := first_problem(self._save(weights, level)):
            self._file = None
            self._resume_if_resident()
            return f"The engine keeps its memory: {problem}."
        self._free({KV_CACHE: Parked(cache), WEIGHTS: weights}, before)
        self._level = level
        logger.info(
            "Asleep. %.2f GiB of the card's memory is free again, and the engine still holds "
            "%.2f GiB. The weights wait %s.",
            (before - (held := current_device().reserved_memory())) / GIB,
            held / GIB,
            "in RAM" if level == 1 else f"on disk, under {envs.cache_directory()}",
        )
        return None

    def drop_kv_cache(self) -> None:
        before = self._release_graphs()
        self._free({KV_CACHE: Parked(storages_of(self._runner.kv_caches))}, before)

    def _release_graphs(self) -> int:
        """Returns the bytes that the engine held with them."""
        device = current_device()
        with watchdog.deadline("its last step"):
            device.synchronize()
        device.release_cached_memory()
        before = device.reserved_memory()
        self._runner.release_graphs()
        gc.unfreeze()  # the heap was frozen with the graphs in it
        freeze_gc_heap()
        return before

    def _free(self, parts: dict[str, Parked], before: int) -> None:
        device = current_device()
        for part in parts.values():
            part.free()
        device.release_cached_memory()
        self._freed_by = time.monotonic() + device.reuse_seconds
        if not self.parked:
            others = before - device.reserved_memory() - sum(p.nbytes for p in parts.values())
            self._working_bytes = max(others, 0) + device.step_bytes
        self.parked = parts | self.parked

    def _save(self, weights: Parked, level: int) -> str | None:
        ranks = self._runner.parallel_config.local_world_size
        needed = ranks * weights.nbytes + _LEFT_FOR_THE_SYSTEM
        directory = envs.cache_directory()
        try:
            if level == 1:
                room, way_out = host_memory.available(), "of RAM. Sleep level 2 uses the disk"
            else:
                directory.mkdir(parents=True, exist_ok=True)
                room = shutil.disk_usage(directory).free
                room += ranks * os.fstat(self._on_disk.fileno()).st_size if self._on_disk else 0
                way_out = f"in {directory}. VLLM_CACHE_ROOT chooses another disk"
            if needed > room:
                return f"it needs {needed / GIB:.1f} GiB, and has {room / GIB:.1f} GiB {way_out}"
            if level == 1:
                self._file = os.fdopen(os.memfd_create("vllm-arc weights"), "r+b")
            else:
                self._file = self._on_disk = self._on_disk or tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
            weights.save(self._file)
        except OSError as error:
            self._on_disk = None
            return f"its weights could not be written ({error})"
        return None

    def wake(self, tags: Collection[str] | None) -> str | None:
        """Brings back the parts that `tags` name, or all. The graphs come with the last of them."""
        parts = {tag: part for tag, part in self.parked.items() if not tags or tag in tags}
        if not parts:
            return None
        if problem := first_problem(self._restore(parts)):
            for part in parts.values():
                part.free()
            current_device().release_cached_memory()
            return f"The engine stays asleep: {problem}."
        self.parked = {tag: part for tag, part in self.parked.items() if tag not in parts}
        if WEIGHTS in parts:
            self._file = None
        self._resume_if_resident()
        return None

    def _restore(self, parts: dict[str, Parked]) -> str | None:
        device = current_device()
        # Without room for the largest step too, the engine would wake only to die in one.
        needed = self._working_bytes + sum(part.nbytes for part in parts.values())
        way_out = "Close the program that has taken the memory, and try again"
        while needed > device.max_free_memory() and time.monotonic() < self._freed_by:
            time.sleep(0.25)
        if needed > (free := device.max_free_memory()):
            return (
                f"it needs {needed / GIB:.2f} GiB on {device.card.name}, where only "
                f"{free / GIB:.2f} GiB is free. {way_out}"
            )
        device.limit_memory()
        try:
            with watchdog.deadline("allocating its memory", watchdog.START_UP_STEPS):
                for part in parts.values():
                    part.allocate()
                device.synchronize()
            if WEIGHTS in parts and self._file:
                parts[WEIGHTS].load(self._file)
        except RuntimeError as error:  # the class of torch's OutOfMemoryError and a driver's errors
            cause = str(error).partition("\n")[0][:200]
            return f"{device.card.name} did not grant {needed / GIB:.2f} GiB ({cause}). {way_out}"
        except OSError as error:
            return f"its weights could not be read ({error}). Start it again"
        return None

    def stands_for_a_reload(self) -> bool:
        """Returns whether the weights are back from level 2, and are still the checkpoint's.

        vLLM's users then call reload_weights, which packed weights would otherwise have to refuse.
        """
        is_back = self._level == 2 and WEIGHTS not in self.parked
        return is_back and self._checkpoint == _files_of(self._runner.model_config)

    def _resume_if_resident(self) -> None:
        if not self.parked:
            with watchdog.deadline("capturing its graphs", watchdog.START_UP_STEPS):
                self._runner.resume()
            current_device().limit_memory()
