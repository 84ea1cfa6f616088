"""The devices that tests run on. REHEARSAL=1 replaces them all with an NVIDIA GPU."""

import contextlib
import functools
import os

from vllm_arc.device import current_device, use_device
from vllm_arc.device.cpu import CpuDevice

REHEARSING = os.environ.get("REHEARSAL") == "1"
MAIN = "cuda" if REHEARSING else "generic"
SIMULATED = () if REHEARSING else ("simulated-b580", "simulated-a770")
ALL = (MAIN, *SIMULATED)


@functools.cache
def get(name):
    """One instance each, so that a kernel is built once per run. A simulated card may be followed
    by a target, as in simulated-a770-generic."""
    if name == "cuda":
        from tests.rehearsal.device import CudaDevice

        return CudaDevice()
    if name.startswith("simulated"):
        from tools.simulator.device import SimulatedDevice

        return SimulatedDevice(*name.split("-")[1:])
    return CpuDevice(name)


def is_simulated(device):
    return hasattr(device, "simulated")


@contextlib.contextmanager
def using(name):
    device, before = get(name), current_device()
    use_device(device)
    try:
        with device.in_use() if is_simulated(device) else contextlib.nullcontext():
            yield device
    finally:
        use_device(before)
