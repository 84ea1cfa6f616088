"""The SYCL CPU device: the shipped generic kernels, on torch's ordinary CPU tensors."""

import contextlib
import ctypes
import functools
import os
import resource
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import psutil
import torch

from vllm_arc.device import cpu_binaries, host_memory, runtime
from vllm_arc.device.base import Device
from vllm_arc.device.cards import Card
from vllm_arc.device.cpu_graph import CpuGraph
from vllm_arc.device.errors import DeviceError
from vllm_arc.device.graphs import Graph

_DEFAULT_KV_CACHE_BYTES = 2 << 30
_WIDENED_VALUES = 1 << 20  # weights that matmul() converts to float32 at a time


@functools.cache
def _queue() -> int:
    """Returns the address of this process's one SYCL CPU queue."""
    # The wheel's own .icd file names a path that does not exist.
    if driver := runtime.library("intel-opencl-rt", "libintelocl.so"):
        listed = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
        paths = dict.fromkeys(filter(None, [str(driver), *listed]))
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(paths)
    launcher = runtime.launcher()
    try:
        return launcher.cpu_queue()
    except RuntimeError as error:
        raise DeviceError(
            f"There is no SYCL CPU device: {error} Install the extra vllm-arc[cpu], and check that "
            "ONEAPI_DEVICE_SELECTOR does not hide it."
        ) from error


class CpuDevice(Device):
    """Runs the kernels on Intel's OpenCL CPU runtime. Launches are blocking."""

    torch_type = "cpu"
    dist_backend = "gloo"
    is_gpu = False
    dense_gemv_rows = 16

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cpu")

    @cached_property
    def card(self) -> Card:
        facts = runtime.launcher().describe(_queue())
        return Card(f"the CPU ({facts['name'].strip()})", "generic", facts["compute_units"], 1)

    @property
    def driver(self) -> str:
        return runtime.launcher().describe(_queue())["driver"]

    def select(self, index: int) -> None:
        """Does nothing, since every process shares the one CPU."""

    def synchronize(self) -> None:
        """Does nothing, since each launch waits for its kernel."""

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def total_memory(self) -> int:
        return host_memory.total()

    def free_memory(self) -> int:
        return host_memory.available()

    def peak_memory(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    def allocated_memory(self) -> int:
        return psutil.Process().memory_info().rss

    def release_cached_memory(self) -> None:
        ctypes.CDLL(None).malloc_trim(0)

    def kv_cache_budget(
        self, share: float, min_bytes: int, largest_step: Callable[[], None]
    ) -> int:
        # RAM is shared with everything else, so take what is useful, not all that is allowed.
        wanted = max(_DEFAULT_KV_CACHE_BYTES, min_bytes + min_bytes // 8)
        return min(wanted, int(self.free_memory() * share))

    def matmul(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        # On a CPU without 16-bit instructions, torch's 16-bit matmul is many times slower than
        # converting to float32.
        if out is None:
            out = x.new_empty(*x.shape[:-1], weight.shape[0])
        wide = x.float()
        step = max(_WIDENED_VALUES // weight.shape[1], 1)
        for start in range(0, weight.shape[0], step):
            part = slice(start, start + step)
            offset = None if bias is None else bias[part].float()
            out[..., part] = torch.nn.functional.linear(wide, weight[part].float(), offset)
        return out

    def int8_matmul(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        # Without VNNI, torch._int_mm is a scalar loop. float32 holds a sum of 1024 int8 products
        # exactly, so K is split into parts of that size.
        parts = zip(x.split(1024, dim=1), weight.split(1024, dim=1), strict=True)
        return functools.reduce(torch.add, ((a.float() @ b.float().T).int() for a, b in parts))

    @contextlib.contextmanager
    def capturing(self, kind: str | None = None) -> Iterator[Callable[[bool], Graph]]:
        yield lambda piecewise: CpuGraph(piecewise, _queue())

    def _build(self, spirv: bytes, make_kernel: Callable[..., Any]) -> Any:
        return cpu_binaries.load_or_build(
            spirv,
            f"{self.card.name} {self.driver}",
            lambda module, is_binary: make_kernel(module, is_cpu_binary=is_binary),
        )

    def _queue_getter(self) -> Callable[[], int]:
        return _queue
