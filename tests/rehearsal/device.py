"""An NVIDIA GPU as a vllm-arc device. All of its torch code is the xpu device's."""

import functools
import importlib.util
import os

import torch

from tests.rehearsal.build import LAUNCHER, OUTPUT
from vllm_arc.device.cards import Card
from vllm_arc.device.gpu import GpuDevice
from vllm_arc.device.manifest import SHIPPED_KERNELS


@functools.cache
def _launcher():
    spec = importlib.util.spec_from_file_location("cuda_launcher", LAUNCHER)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class CudaDevice(GpuDevice):
    torch_type = "cuda"
    dist_backend = "nccl"
    matmul_rate = 500e12

    def __init__(self, kernel_directory=OUTPUT):
        super().__init__("cuda", kernel_directory)
        if not any(SHIPPED_KERNELS.glob("*/manifest.json")):
            # The package reads sizes and formats from a manifest, in child processes too.
            os.environ.setdefault("VLLM_ARC_KERNEL_DIR", str(OUTPUT))

    @functools.cached_property
    def card(self):
        gpu = torch.cuda.get_device_properties(self._index)
        warps = gpu.max_threads_per_multi_processor // 32
        return Card(gpu.name, "cuda", gpu.multi_processor_count, warps)

    def supported_graphs(self):
        return ("native", "list")

    @property
    def driver(self):
        return f"CUDA {torch.version.cuda}"

    def pin(self, size):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def release_cached_memory(self):
        torch._C._cuda_clearCublasWorkspaces()  # oneDNN keeps none in torch's allocator
        super().release_cached_memory()

    def _map(self, address, size):
        self.synchronize()  # makes the context current
        portable_and_mapped = 3
        torch.cuda.check_error(
            torch.cuda.cudart().cudaHostRegister(address, size, portable_and_mapped)
        )
        return address

    def _launcher(self):
        return _launcher()

    def load(self, info):
        self.synchronize()  # makes the context current
        signature = _launcher().Signature(*self.signature_of(info))
        return _launcher().Kernel(
            self._queue_getter(), info.path.read_bytes(), info.name, signature
        )
