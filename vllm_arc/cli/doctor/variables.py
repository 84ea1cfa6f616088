"""Environment variables that do harm, most of them copied from recipes for other Arc stacks."""

import os
from collections.abc import Iterator

from vllm_arc import envs
from vllm_arc.cli.doctor.findings import Finding, error, warning

_SLOWS = "is for debugging, and slows every launch"
# The harm that each variable does, unless it is empty or 0.
_HARMFUL_ON_A_GPU = {
    "SYCL_CACHE_PERSISTENT": "can crash the first kernel build; the driver has its own cache",
    "OCL_ICD_VENDORS": "can hide the OpenCL driver from oneDNN",
    "SYCL_DEVICE_ALLOWLIST": "can hide the card",
    "NEOReadDebugKeys": "lets other variables override the GPU driver's settings",
    "ZE_SERIALIZE": _SLOWS,
    "UR_L0_SERIALIZE": _SLOWS,
    "ZE_ENABLE_VALIDATION_LAYER": _SLOWS,
    "SYCL_UR_TRACE": _SLOWS,
}
_OF_OTHER_STACKS = (
    "BIGDL_",
    "IPEX_",
    "SYCL_DEVICE_FILTER",
    "TORCH_LLM_ALLREDUCE",
    "USE_XETLA",
    "VLLM_XPU_ENABLE_XPU_GRAPH",
)


def _ours() -> Iterator[Finding]:
    for name, read in envs.VARIABLES.items():
        try:
            read()
        except ValueError as problem:
            yield error("variables", str(problem), f"Correct {name}, or unset it.")


def _vllms() -> Iterator[Finding]:
    plugins = os.environ.get("VLLM_PLUGINS")
    if plugins is not None and "arc" not in plugins.split(","):
        yield error(
            "variables",
            f"VLLM_PLUGINS={plugins} keeps vLLM from loading vllm-arc.",
            "Unset it, or add arc to the list.",
        )
    if os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") == "fork":
        yield warning(
            "variables",
            "VLLM_WORKER_MULTIPROC_METHOD=fork, but the SYCL runtime does not survive a fork.",
            "Run `unset VLLM_WORKER_MULTIPROC_METHOD`.",
        )


def _lets_through(selector: str, backend: str, kind: str) -> bool:
    """Returns whether a ONEAPI_DEVICE_SELECTOR can leave a device of that backend and kind.

    Its terms have the form backend:devices. A term that starts with ! discards devices, and a
    selector of only such terms starts from *:*.
    """
    terms = [term.strip() for term in selector.lower().split(";") if term.strip()]
    accepted = all(term.startswith("!") for term in terms)
    for term in terms:
        named, _, listed = term.removeprefix("!").partition(":")
        if named not in ("*", backend):
            continue
        devices = [device.strip().partition(".")[0] for device in listed.split(",")]
        every = "*" in devices or kind in devices
        if term.startswith("!"):
            if every:
                return False
        elif every or any(device.isdigit() for device in devices):
            accepted = True
    return accepted


def _selector(on_gpu: bool) -> Iterator[Finding]:
    selector = os.environ.get("ONEAPI_DEVICE_SELECTOR")
    needed = ("level_zero", "gpu") if on_gpu else ("opencl", "cpu")
    if selector and not _lets_through(selector, *needed):
        yield error(
            "variables",
            f"ONEAPI_DEVICE_SELECTOR={selector} hides {':'.join(needed)}, which serving uses.",
            "Run `unset ONEAPI_DEVICE_SELECTOR`. ZE_AFFINITY_MASK chooses among cards.",
        )


def check(on_gpu: bool) -> Iterator[Finding]:
    """Checks our variables, vLLM's, the device selector, and leftovers of other Arc stacks."""
    yield from _ours()
    yield from _vllms()
    yield from _selector(on_gpu)
    for name, harm in _HARMFUL_ON_A_GPU.items() if on_gpu else ():
        if (value := os.environ.get(name, "")) not in ("", "0"):
            yield warning("variables", f"{name}={value} {harm}.", f"Run `unset {name}`.")
    if unused := sorted(name for name in os.environ if name.startswith(_OF_OTHER_STACKS)):
        yield warning(
            "variables",
            f"Meant for other Arc stacks, and without effect here: {', '.join(unused)}.",
            f"Run `unset {' '.join(unused)}`.",
        )
