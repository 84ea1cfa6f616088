"""Checks the cards, the driver, the installation and the environment, and gives the fix for each
problem. It changes nothing. With VLLM_ARC_DEVICE=cpu it checks the CPU device instead of a card.
The exit status is 1 if there is an error, and 0 if there are at most warnings."""

import argparse

from vllm_arc import envs
from vllm_arc.cli.arguments import seconds
from vllm_arc.cli.doctor import (
    driver,
    hardware,
    packages,
    probe_runner,
    report,
    torch_device,
    variables,
)
from vllm_arc.cli.doctor.findings import Finding
from vllm_arc.cli.doctor.host import Host
from vllm_arc.device import sysfs

# The seconds to wait for each answer from the driver.
DEFAULT_TIMEOUT = 8.0
# A first import of torch reads gigabytes and compiles its bytecode.
_LOADING_SECONDS = 300.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=seconds,
        metavar="SECONDS",
        help=f"how long to wait for torch and the driver in all (default: {DEFAULT_TIMEOUT:g} for "
        f"each answer of the driver's, and {_LOADING_SECONDS:g} for loading files)",
    )


def _wants_the_cpu() -> bool:
    try:
        return envs.device() == "cpu"
    except ValueError:
        return False


def examine(host: Host, gpus: list[sysfs.PciGpu], timeout: float | None) -> list[Finding]:
    """Runs every check, and returns the findings in the order that they are printed."""
    limits = (timeout, None) if timeout else (DEFAULT_TIMEOUT, _LOADING_SECONDS)
    if _wants_the_cpu():
        (cpu,) = probe_runner.run(["cpu"], host, *limits)
        return [
            *hardware.check_unused(gpus),
            *packages.check(host, on_gpu=False),
            *variables.check(on_gpu=False),
            *torch_device.check_cpu(cpu),
        ]
    level_zero, torch = probe_runner.run(["level_zero", "torch"], host, *limits)
    working = torch_device.working_ids(torch)
    has_hardware = bool(gpus or working or host.wsl)
    failed = torch.ending != "done"
    return [
        *hardware.check(host, gpus, working),
        *(driver.check(host, gpus, level_zero, bool(working)) if has_hardware else ()),
        *packages.check(host, on_gpu=has_hardware),
        *variables.check(on_gpu=True),
        *(torch_device.check_gpu(host, torch, level_zero) if has_hardware or failed else ()),
    ]


def run(arguments: argparse.Namespace) -> int:
    host = Host()
    gpus = sysfs.intel_gpus(host.root)
    findings = examine(host, gpus, arguments.timeout)
    print(
        report.as_json(host, gpus, findings) if arguments.json else report.as_text(host, findings)
    )
    return 0 if report.passed(findings) else 1
