"""Self-tests before serving, and on a failure falls back to the generic kernels or refuses."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence, Set

import torch
from tqdm import tqdm
from vllm.config import get_current_vllm_config_or_none

from vllm_arc.device import DeviceError, current_device, use_device
from vllm_arc.ops.weight_formats import WEIGHT_FORMATS
from vllm_arc.selftest import checks, verdicts
from vllm_arc.selftest.checks import Check, Result

logger = logging.getLogger(f"vllm.{__name__}")


def _failures(chosen: Callable[[], Iterable[Check]]) -> list[Result]:
    """Runs the checks that have not passed before, and returns those that fail. An earlier failure
    is retried, since its cause may have been temporary."""
    known = verdicts.load()
    due = [check for check in chosen() if check.name not in known or known[check.name].problem]
    if not due:
        return []
    device = current_device()
    logger.info("Self-testing the %s kernels on %s", device.manifest.target, device.card.name)
    config = get_current_vllm_config_or_none()
    shown = config is not None and config.load_config.use_tqdm_on_load
    results = [checks.run(check) for check in tqdm(due, "Self-testing", disable=not shown)]
    verdicts.store(results)
    return [result for result in results if result.problem]


def _listed(failures: Sequence[Result]) -> str:
    return "; ".join(f"{failure.name}: {failure.problem}" for failure in failures[:4])


def _is_for_quantized_weights(name: str) -> bool:
    kernel = current_device().manifest.kernels[name]
    return kernel.op == "gemv_w8a8" or kernel.variant.get("format") in WEIGHT_FORMATS


def admit(
    dtype: torch.dtype,
    head_size: int,
    experts: bool = False,
    hybrid: bool = False,
    cache: str = "auto",
    quantized: bool = True,
    mamba: bool = False,
) -> None:
    """Runs the quick checks in `dtype` before the weights load, and again any check that has failed
    before. Afterwards the current device has passed them; otherwise this raises DeviceError."""

    def chosen() -> Iterator[Check]:
        failed = {name for name, result in verdicts.load().items() if result.problem}
        for check in checks.checks((dtype,), head_size, experts, hybrid, cache, mamba):
            needs_quantization = any(map(_is_for_quantized_weights, check.kernels))
            due = check.name in failed or (check.quick and (quantized or not needs_quantization))
            # Graphs are checked at every start, and an alternative tiling when it is chosen.
            if due and check.family != "graphs" and not check.alternative:
                yield check

    _pass_or_fall_back(chosen, dtype)


def admit_kernels(names: Set[str], dtype: torch.dtype, cache: str = "auto") -> bool:
    """Checks the kernels that the loaded model needs, and returns whether they passed.

    If not, the generic kernels are now in use, and the weights must be packed again for them.
    Raises DeviceError if there is nothing to fall back to.
    """
    device = current_device()
    # The generic kernels have other names, which the next call will bring.
    _pass_or_fall_back(
        lambda: checks.for_kernels(names, dtype, cache) if current_device() is device else [], dtype
    )
    return current_device() is device


def admit_alternative(name: str, dtype: torch.dtype, cache: str = "auto") -> bool:
    """Checks an alternative tiling, and returns whether it passed. If not, its default serves."""
    failures = _failures(lambda: checks.for_kernels({name}, dtype, cache))
    if failures:
        logger.warning(
            "The tiling %s FAILED its self-test (%s), and is not used. Please report the output of "
            "`vllm-arc selftest`.",
            name,
            _listed(failures),
        )
    return not failures


def _pass_or_fall_back(chosen: Callable[[], Iterable[Check]], dtype: torch.dtype) -> None:
    device, failures = current_device(), _failures(chosen)
    if failures and device.manifest.has_fallback and all(f.family != "torch" for f in failures):
        logger.error(
            "\n%s\nThe %s (XMX) kernels FAILED their self-test on %s (%s).\nFALLING BACK to the "
            "generic kernels, which are several times slower. Update the GPU driver, and please "
            "report the output of `vllm-arc selftest`.\n%s",
            "!" * 80,
            device.manifest.target,
            device.card.name,
            _listed(failures),
            "!" * 80,
        )
        use_device(device.with_generic_kernels())
        failures = _failures(chosen)
    if failures:
        other = "float16" if dtype == torch.bfloat16 else "bfloat16"
        raise DeviceError(
            f"{device.card.name} fails the self-test in {str(dtype).removeprefix('torch.')}, so it "
            f"would give wrong answers ({_listed(failures)}). Try --dtype {other}, or update the "
            "GPU driver. `vllm-arc selftest` prints a full report."
        )
