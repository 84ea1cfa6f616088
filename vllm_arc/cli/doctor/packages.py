"""The Python environment: versions, leftovers of other Arc stacks, and clashing oneAPI runtimes."""

import filecmp
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from vllm_arc import envs
from vllm_arc.cli.doctor.findings import Finding, error, ok, warning
from vllm_arc.cli.doctor.host import Host, numbers, on_library_path
from vllm_arc.device.errors import DeviceError
from vllm_arc.device.manifest import SHIPPED_KERNELS, Manifest

REINSTALL = "Install into a new virtual environment, as docs/manual/install.md shows."

_LEFTOVERS = (
    "ipex-llm",
    "bigdl-llm",
    "bigdl-core-xe-21",
    "bigdl-core-xe-23",
    "intel-extension-for-pytorch",
    "oneccl-bind-pt",
)
_RUNTIME_PACKAGES = ("intel-sycl-rt", "intel-cmplr-lib-ur", "intel-cmplr-lib-rt")
# These libraries call each other's private interfaces, so all must come from one release.
_RUNTIME_LIBRARIES = (
    "libsycl.so.9",
    "libur_loader.so.0",
    "libur_adapter_level_zero.so.0",
    "libur_adapter_level_zero_v2.so.0",
    "libumf.so.1",
)


def _requirements(host: Host) -> Iterator[Finding]:
    ours = host.package("vllm-arc")
    if ours is None or host.package("packaging") is None:
        problem = f"vllm-arc is not installed, with its requirements, for {sys.executable}."
        yield error("packages", problem, f"{REINSTALL} In a checkout, run `make setup`.")
        return
    # Imported late, so that the doctor also runs from a checkout whose set-up failed.
    from packaging.requirements import Requirement

    fine = []
    for required in map(Requirement, ours.requires or []):
        if required.marker and not required.marker.evaluate({"extra": ""}):
            continue
        version = host.version(required.name)
        if version is None:
            yield error("packages", f"{required.name} is not installed.", REINSTALL)
        elif not required.specifier.contains(version, prereleases=True):
            problem = f"{required.name} is {version}, but vllm-arc needs {required.specifier}."
            yield error("packages", problem, REINSTALL)
        else:
            fine.append(f"{required.name} {version}")
    if fine:
        yield ok("packages", f"{', '.join(fine)}.")


def _leftovers(host: Host) -> Iterator[Finding]:
    if found := {name: version for name in _LEFTOVERS if (version := host.version(name))}:
        listed = ", ".join(f"{name} {version}" for name, version in found.items())
        yield error(
            "leftovers",
            f"Built for an older torch, and liable to break this one's import: {listed}.",
            f"Run `pip uninstall {' '.join(found)}`. vllm-arc needs none of them.",
        )


def _runtime_packages(host: Host) -> Iterator[Finding]:
    found = {name: version for name in _RUNTIME_PACKAGES if (version := host.version(name))}
    if len({numbers(version)[:2] for version in found.values()}) > 1:
        listed = ", ".join(f"{name} {version}" for name, version in found.items())
        yield error("oneAPI", f"Intel's packages are of different releases: {listed}.", REINSTALL)


def _differs(first: Path, second: Path) -> bool:
    try:
        return not filecmp.cmp(first, second)
    except OSError:  # the dynamic loader passes over what it cannot read
        return False


def _runtime_libraries(host: Host) -> Iterator[Finding]:
    """Checks that LD_PRELOAD and LD_LIBRARY_PATH do not bring in another oneAPI runtime."""
    if (directory := host.runtime_directory) is None:
        return
    preloaded = [Path(name) for name in re.split("[: ]+", os.environ.get("LD_PRELOAD", "")) if name]
    clashes = []
    for name in _RUNTIME_LIBRARIES:
        stem = name.partition(".so")[0]
        offered = [(p, "LD_PRELOAD") for p in preloaded if p.name.partition(".so")[0] == stem]
        offered += [(path, "LD_LIBRARY_PATH") for path in on_library_path(name)]
        if offered and _differs(offered[0][0], directory / name):
            path, variable = offered[0]
            clashes.append(f"{path}, on {variable}, takes the place of {directory / name}.")
    fix = (
        "Open a shell that does not source oneAPI's setvars.sh (look in ~/.bashrc), or run "
        "`unset LD_LIBRARY_PATH LD_PRELOAD`. The environment has its own runtime."
    )
    if clashes:
        yield error("oneAPI", f"Two oneAPI runtimes clash. {' '.join(clashes)}", fix)
    elif os.environ.get("SETVARS_COMPLETED"):
        yield warning("oneAPI", "oneAPI's setvars.sh was sourced in this shell.", fix)
    else:
        yield ok("oneAPI", f"No other runtime hides the one in {directory}.")


def _kernels() -> Iterator[Finding]:
    chosen = envs.kernel_directory()
    targets = [target for target in envs.KERNELS if target != "auto"]
    directory = chosen or SHIPPED_KERNELS
    if chosen:  # kernels built elsewhere may serve one target only
        targets = [target for target in targets if os.path.isdir(chosen / target)] or targets
    fix = (
        "Unset VLLM_ARC_KERNEL_DIR." if chosen else "Reinstall, or in a checkout run `make setup`."
    )
    for target in targets:
        try:
            kernels = Manifest.read(directory / target).kernels.values()
            complete = all(kernel.path.is_file() for kernel in kernels)
        except (DeviceError, OSError, ValueError, KeyError, TypeError):
            complete = False
        if not complete:
            problem = f"The {target} kernels in {directory} are missing or damaged."
            yield error("kernels", problem, fix)
            return
    yield ok("kernels", f"Built for {', '.join(targets)}.")


def _compiler(host: Host, on_gpu: bool) -> Iterator[Finding]:
    if not any(map(shutil.which, (os.environ.get("CC", "cc"), "gcc", "clang"))):
        yield ok(
            "compiler",
            "There is no C compiler. Only --attention-backend TRITON_ATTN would need one.",
        )
    intel = [name for name in ("triton-xpu", "pytorch-triton-xpu") if host.package(name)]
    if on_gpu and intel and host.package("triton"):
        yield warning(
            "compiler",
            f"triton and {intel[0]} have overwritten each other's files. vllm-arc launches "
            "neither, but vLLM imports them.",
            f"Run `pip uninstall triton {intel[0]}`.",
        )


def check(host: Host, on_gpu: bool) -> Iterator[Finding]:
    """Checks the installed packages, the oneAPI runtime, the built kernels and the C compiler."""
    yield from _requirements(host)
    yield from _leftovers(host)
    yield from _runtime_packages(host)
    yield from _runtime_libraries(host)
    yield from _kernels()
    yield from _compiler(host, on_gpu)
