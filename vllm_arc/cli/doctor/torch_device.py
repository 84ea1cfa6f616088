"""Checks the device as torch sees it, which is how the engine will see it."""

from collections.abc import Iterator
from typing import Any

from vllm_arc.cli.doctor import driver
from vllm_arc.cli.doctor.findings import Finding, error, ok, size, warning
from vllm_arc.cli.doctor.host import Host
from vllm_arc.cli.doctor.packages import REINSTALL
from vllm_arc.cli.doctor.probe_runner import Outcome
from vllm_arc.device.cards import DISCRETE

_CLASH_OR_REINSTALL = f"Fix what is reported above. Otherwise: {REINSTALL}"


def working_ids(torch: Outcome) -> set[int]:
    """Returns the PCI ids of the GPUs on which the torch probe has launched a kernel."""
    return {gpu["device_id"] for gpu in torch.gpus}


def _gpu(index: int, gpu: dict[str, Any]) -> Iterator[Finding]:
    card, free, total = DISCRETE.get(gpu["device_id"]), gpu["free_memory"], gpu["total_memory"]
    name = card.name if card else gpu["name"]
    # Without CAP_PERFMON, i915 reports all of the memory as free, whatever other programs hold.
    memory = f"{size(free)} free of {size(total)}" if free and free < total else size(total)
    yield ok("torch", f"GPU {index} answers: {name}, {memory}, driver {gpu['driver_version']}.")
    by_hand = "If other programs use the GPU, set --kv-cache-memory-bytes."
    if free is None:
        problem = f"The driver does not tell how much of the {name}'s memory is free."
        yield warning("memory", f"{problem} Serving goes by an estimate.", by_hand)
    elif free == 0:
        yield warning(
            "memory",
            f"The driver reports no free memory on the {name}, as releases before 26.18 do of an "
            "idle card. Serving goes by an estimate.",
            f"Update the driver. {by_hand}",
        )
    elif card and free < total // 2:
        yield warning(
            "memory",
            f"Other programs hold {size(total - free)} of the {name}'s {size(total)}.",
            "Unless that is your server, stop them; `sudo fuser -v /dev/dri/*` lists them.",
        )


def _no_gpu(host: Host, level_zero: Outcome) -> Finding:
    fix = "Fix what is reported above."
    if level_zero.gpus:
        fix = (
            "Level Zero finds one, so check ZE_AFFINITY_MASK and ONEAPI_DEVICE_SELECTOR. If they "
            "are right, the SYCL runtime is not finding its own libraries: run "
            f"`export LD_LIBRARY_PATH={host.runtime_directory}`."
        )
    return error("torch", "torch finds no GPU.", fix)


def check_gpu(host: Host, torch: Outcome, level_zero: Outcome) -> Iterator[Finding]:
    """Reports each GPU that answered the torch probe, and why the probe failed, if it did."""
    for index, gpu in enumerate(torch.gpus):
        yield from _gpu(index, gpu)
    if torch.facts.get("xpu_build") is False:
        yield error(
            "torch",
            f"torch {torch.facts['torch']} is not an xpu build, so it cannot use an Intel GPU.",
            f"{REINSTALL} In a checkout, run `make setup DEVICE=xpu`.",
        )
    elif torch.ending == "done":
        if not torch.gpus:
            yield _no_gpu(host, level_zero)
    elif "GPU" in torch.step:
        yield torch.failure(
            "torch", driver.UPDATE, driver.AFTER_A_HANG, f"{driver.versions(host)}."
        )
    else:
        yield torch.failure("torch", _CLASH_OR_REINSTALL, _CLASH_OR_REINSTALL)


def check_cpu(cpu: Outcome) -> Iterator[Finding]:
    """Reports whether the SYCL CPU device started in its probe."""
    if cpu.ending == "done":
        yield ok(
            "CPU device", "Serving uses {name}, with the {target} kernels.".format(**cpu.facts)
        )
    else:
        yield cpu.failure("CPU device", _CLASH_OR_REINSTALL, _CLASH_OR_REINSTALL)
