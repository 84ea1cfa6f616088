"""The doctor's child process, which does everything that can crash or hang.

It runs as `python -m vllm_arc.cli.doctor.probe_process PROBE FD SECONDS`. It announces each step
before taking it, in lines of JSON on the descriptor FD.
"""

import json
import os
import resource
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

from vllm_arc.device import level_zero, runtime

Record = dict[str, Any]


def _step(doing: str) -> Record:
    return {"step": doing, "at": time.monotonic()}


def _level_zero() -> Iterator[Record]:
    # The numbers that a mask takes are those of the unmasked list.
    os.environ.pop("ZE_AFFINITY_MASK", None)
    yield _step("listing the GPUs")
    for gpu in level_zero.gpus():
        yield {"gpu": gpu._asdict()}


def _launch(index: int) -> Iterator[Record]:
    """Launches one kernel, which is where a mismatched driver and loader first crash."""
    yield _step("loading the launcher")
    runtime.launcher()
    from vllm_arc.device.xpu import XpuDevice

    yield _step(f"building a kernel for GPU {index}")
    device = XpuDevice()
    device.select(index)
    kernel = device.kernels["positions"]
    yield _step(f"launching a kernel on GPU {index}")
    kernel.launch(1, device.manifest.subgroup_size, requests=0, capacity=0)  # it touches no memory
    device.synchronize()


def _torch() -> Iterator[Record]:
    yield _step("importing torch")
    import torch

    yield {"facts": {"torch": torch.__version__, "xpu_build": torch.xpu._is_compiled()}}
    yield _step("listing the GPUs")
    for index in range(torch.xpu.device_count()):
        yield _step(f"reading the properties of GPU {index}")
        properties = torch.xpu.get_device_properties(index)
        gpu = {
            name: getattr(properties, name)
            for name in ("name", "device_id", "driver_version", "total_memory")
        }
        yield _step(f"asking for the free memory of GPU {index}")
        try:
            gpu["free_memory"] = torch.xpu.mem_get_info(index)[0]
        except RuntimeError:
            gpu["free_memory"] = None
        yield _step(f"copying to GPU {index} and back")
        sent = torch.arange(1024)
        if not torch.equal(sent.to(f"xpu:{index}").cpu(), sent):
            raise RuntimeError("the data came back changed")
        yield from _launch(index)
        yield {"gpu": gpu}
    yield _step("loading the launcher")
    runtime.launcher()


def _cpu() -> Iterator[Record]:
    yield _step("importing torch")
    from vllm_arc.device.cpu import CpuDevice

    yield _step("loading the launcher")
    runtime.launcher()
    yield _step("starting the SYCL CPU device")
    device = CpuDevice()
    yield {"facts": {"name": device.card.name}}
    yield _step("choosing the kernels")
    yield {"facts": {"target": device.manifest.target}}


def main(name: str, descriptor: str, seconds: str) -> None:
    """Runs the probe `name`. An alarm ends it if a step takes a little longer than `seconds`."""
    # Dumping the core of a crash would take longer than the doctor has.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def send(record: Record) -> None:
        # The doctor stops a probe that hangs. The alarm covers a doctor that has itself been
        # killed.
        signal.alarm(int(float(seconds)) + 5)
        os.write(int(descriptor), f"{json.dumps(record)}\n".encode())

    try:
        for record in {"level_zero": _level_zero, "torch": _torch, "cpu": _cpu}[name]():
            send(record)
        send({"ending": "done", "detail": ""})
    except Exception as problem:
        send({"ending": "raised", "detail": " ".join(str(problem).split()) or repr(problem)})
    os._exit(0)  # unloading a driver is one more place to hang


if __name__ == "__main__":
    main(*sys.argv[1:])
