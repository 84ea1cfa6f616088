"""The quick self-test before serving, and what follows from it."""

import logging
from collections.abc import Sequence

import torch

from vllm_arc import device
from vllm_arc.selftest import checks, verdicts
from vllm_arc.selftest.checks import Result

logger = logging.getLogger(f"vllm.{__name__}")


def _failures(
    dtype: torch.dtype, head_size: int, experts: bool, hybrid: bool, cache: str
) -> list[Result]:
    """Runs the quick checks that have not passed before. Failures that the full self-test found
    count too. A failure may be a passing one, such as a lack of memory, so each is tried again."""
    known = verdicts.load()
    # Graphs have a check of their own, at every start.
    due = [
        check
        for check in checks.checks((dtype,), head_size, experts, hybrid, cache)
        if check.family != "graphs"
        and (known[check.name].problem if check.name in known else check.quick)
    ]
    if not due:
        return []
    on = device.current()
    logger.info("Self-testing the %s kernels on %s", on.manifest.target, on.card.name)
    results = [checks.run(check) for check in due]
    verdicts.store(results)
    return [result for result in results if result.problem]


def _listed(failures: Sequence[Result]) -> str:
    return "; ".join(f"{failure.name}: {failure.problem}" for failure in failures[:4])


def admit(
    dtype: torch.dtype,
    head_size: int,
    experts: bool = False,
    hybrid: bool = False,
    cache: str = "auto",
) -> None:
    """Leaves a device in use that gives right answers in `dtype`, or raises."""
    on, failures = device.current(), _failures(dtype, head_size, experts, hybrid, cache)
    if failures and on.manifest.has_fallback and all(f.family != "torch" for f in failures):
        logger.error(
            "\n%s\nThe %s (XMX) kernels FAILED their self-test on %s (%s).\nFALLING BACK to the "
            "generic kernels, which are several times slower. Update the GPU driver, and please "
            "report the output of `vllm-arc selftest`.\n%s",
            "!" * 80,
            on.manifest.target,
            on.card.name,
            _listed(failures),
            "!" * 80,
        )
        device.use(on.with_generic_kernels())
        failures = _failures(dtype, head_size, experts, hybrid, cache)
    if failures:
        other = "float16" if dtype == torch.bfloat16 else "bfloat16"
        raise device.DeviceError(
            f"{on.card.name} fails the self-test in {str(dtype).removeprefix('torch.')}, so it "
            f"would give wrong answers ({_listed(failures)}). Try --dtype {other}, or update the "
            "GPU driver. `vllm-arc selftest` prints a full report."
        )
