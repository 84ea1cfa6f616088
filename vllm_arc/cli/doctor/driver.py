"""Intel's user-space GPU driver and the Level Zero loader: their versions, and what they find."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_arc.cli.doctor.findings import Finding, error, ok, warning
from vllm_arc.cli.doctor.host import Host, numbers
from vllm_arc.cli.doctor.probe_runner import Outcome
from vllm_arc.device.sysfs import PciGpu, name_of

_DRIVER, _LOADER = "libze_intel_gpu.so.1", "libze_loader.so.1"
# The driver's file is named after its build, which is the third number of a release.
_MIN_BUILD = 38308
_MIN_LOADER = (1, 28, 2)
# From release 26.27 on, the first launch crashes under an older loader.
_PAIRED_BUILD, _PAIRED_LOADER = 39122, (1, 32)

UPDATE = (
    "Install Intel's GPU driver (libze-intel-gpu1 and intel-opencl-icd, 26.18 or later) and the "
    "Level Zero loader (libze1, 1.32 or later) together, as docs/manual/install.md shows."
)
_CARD_OR_UPDATE = f"Fix what is reported above about the card. Otherwise: {UPDATE}"
AFTER_A_HANG = (
    "Look for a GPU reset in `sudo dmesg`, and reboot. If it recurs, update the kernel and "
    "linux-firmware."
)


def _version(library: Path) -> str | None:
    version = library.name.partition(".so.")[2]
    return version if len(numbers(version)) == 3 else None


def versions(host: Host) -> str:
    """Returns the driver's and the loader's versions from their file names, loading neither."""
    parts = []
    for what, name in (("driver", _DRIVER), ("loader", _LOADER)):
        found = host.libraries(name)
        version = (_version(found[0]) or "of unknown version") if found else "not found"
        parts.append(f"{what} {version}")
    return f"GPU {', Level Zero '.join(parts)}"


def _libraries(host: Host) -> Iterator[Finding]:
    """Checks the versions of the driver and the loader, and that no copy hides another."""
    drivers, loaders = host.libraries(_DRIVER), host.libraries(_LOADER)
    yield ok("driver", f"{versions(host)}.")
    driver, loader = (numbers(_version(x[0]) or "") if x else () for x in (drivers, loaders))
    # A build that was not given its number calls itself 0.
    if driver and 0 < driver[2] < _MIN_BUILD:
        yield warning(
            "driver",
            f"The GPU driver is build {driver[2]}, older than release 26.18 ({_MIN_BUILD}). "
            "Older ones miss new cards, and some report no free memory on an idle one.",
            UPDATE,
        )
    if driver and loader and driver[2] >= _PAIRED_BUILD and loader < _PAIRED_LOADER:
        yield error(
            "driver",
            f"The GPU driver (build {driver[2]}) needs the Level Zero loader 1.32 or later, not "
            f"{_version(loaders[0])}. Together they crash at the first launch of a kernel.",
            UPDATE,
        )
    elif loader and loader < _MIN_LOADER:
        yield warning(
            "driver",
            f"The Level Zero loader {_version(loaders[0])} is older than 1.28.2. With a newer "
            "driver, it can crash when a card's properties are read.",
            UPDATE,
        )
    for copies in (drivers, loaders):
        if len(copies) > 1:
            yield warning(
                "driver",
                f"{copies[0]} hides {', '.join(map(str, copies[1:]))}.",
                "Keep only the copy that was installed together with the rest of the driver.",
            )
    if drivers and not any(host.path("/etc/OpenCL/vendors").glob("intel*.icd")):
        yield warning(
            "driver",
            "Intel's OpenCL driver is not registered in /etc/OpenCL/vendors. oneDNN, which does "
            "torch's matrix products, can need it to build its kernels.",
            "Install intel-opencl-icd, of the same release as libze-intel-gpu1.",
        )


def _no_gpu(host: Host, probe: Outcome) -> Finding:
    """Explains why the Level Zero probe has listed no GPU."""
    if probe.ending != "done" and probe.ending != "raised":
        return probe.failure("Level Zero", UPDATE, AFTER_A_HANG, f"{versions(host)}.")
    if missing := [name for name in (_LOADER, _DRIVER) if not host.libraries(name)]:
        return error("Level Zero", f"Not installed: {' and '.join(missing)}.", UPDATE)
    said = " ".join(filter(None, [probe.detail, probe.last_words]))
    return error(
        "Level Zero",
        f"Level Zero finds no GPU{f': {said}' if said else '.'}",
        _CARD_OR_UPDATE,
    )


def _mask(gpus: list[dict[str, Any]]) -> Iterator[Finding]:
    """Checks that ZE_AFFINITY_MASK is well-formed, and selects a GPU worth using."""
    mask = os.environ.get("ZE_AFFINITY_MASK", "")
    if mask in ("", "default"):
        return
    setting = f"ZE_AFFINITY_MASK={mask}"
    best = min(gpus, key=lambda gpu: gpu["integrated"])
    fix = f"Unset it, or set it to {best['number']} for the {name_of(best['device_id'])}."
    if not re.fullmatch(r"\s*\d+(\.\d+)*\s*(,\s*\d+(\.\d+)*\s*)*,?", mask):
        yield error("card choice", f"{setting} is not a list of numbers, such as 0 or 0,1.", fix)
        return
    wanted = {numbers(entry.strip())[0] for entry in mask.split(",") if entry}
    chosen = [gpu for gpu in gpus if gpu["number"] in wanted]
    if not chosen:
        yield error("card choice", f"{setting} hides every GPU.", fix)
    elif absent := wanted - {gpu["number"] for gpu in chosen}:
        yield warning("card choice", f"{setting} names GPU {min(absent)}, which is not there.", fix)
    elif all(gpu["integrated"] for gpu in chosen) and not best["integrated"]:
        yield warning("card choice", f"{setting} selects only the integrated GPU.", fix)


def _unlisted(host: Host, cards: list[PciGpu], gpus: list[dict[str, Any]]) -> Iterator[Finding]:
    """Reports each card that Linux lists and Level Zero does not.

    Beside an integrated GPU, such a card would otherwise only show as a slow server.
    """
    for card in cards:
        offered = card.discrete and card.render_node and host.has(card.render_node)
        if offered and all(gpu["device_id"] != card.device_id for gpu in gpus):
            finding = error(
                "Level Zero",
                f"Level Zero does not list the {card.name} at {card.address}, so serving would "
                "take another GPU.",
                _CARD_OR_UPDATE,
            )
            yield finding if all(gpu["integrated"] for gpu in gpus) else finding.softened()


def check(host: Host, cards: list[PciGpu], probe: Outcome, torch_works: bool) -> Iterator[Finding]:
    """Checks the driver's libraries, and what the Level Zero `probe` has found of the `cards`."""
    yield from _libraries(host)
    if probe.ending == "done" and probe.gpus:
        listed = "; ".join(f"{gpu['number']}: {name_of(gpu['device_id'])}" for gpu in probe.gpus)
        yield ok("Level Zero", f"The GPUs, by their numbers in ZE_AFFINITY_MASK, are {listed}.")
        yield from _unlisted(host, cards, probe.gpus)
        yield from _mask(probe.gpus)
    else:
        # This probe ignores the mask, so it can trip over a card that serving never touches.
        finding = _no_gpu(host, probe)
        yield finding.softened() if torch_works else finding
