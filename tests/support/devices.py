"""The devices that tests run on. REHEARSAL=1 replaces them all with an NVIDIA GPU."""

import contextlib
import functools
import os

from tests.emulation.build import OUTPUT as EMULATED_KERNELS
from vllm_arc import device
from vllm_arc.device.cpu import CpuDevice

REHEARSING = os.environ.get("REHEARSAL") == "1"
MAIN = "cuda" if REHEARSING else "generic"
EMULATED = () if REHEARSING else ("xe2-emulated", "xehpg-emulated")
ALL = (MAIN, *EMULATED)


@functools.cache
def get(name):
    """One instance each, so that a kernel is built once per run."""
    if name == "cuda":
        from tests.rehearsal.device import CudaDevice

        return CudaDevice()
    target, _, emulated = name.partition("-")
    return CpuDevice(target, EMULATED_KERNELS if emulated else None)


@contextlib.contextmanager
def using(name):
    before = device.current()
    device.use(get(name))
    try:
        yield device.current()
    finally:
        device.use(before)
