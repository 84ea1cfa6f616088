"""Measures the host time of one kernel launch, without graphs."""

import statistics
from collections.abc import Callable
from functools import partial

from benchmarks.cases import randn
from vllm_arc.device import current_device
from vllm_arc.device.timing import wall_seconds
from vllm_arc.ops.linear import linear
from vllm_arc.ops.norm import rms_norm

_BURST = 200  # few enough for the queue to take them without making the host wait


def _microseconds(call: Callable[[], object]) -> float:
    def burst() -> None:
        for _ in range(_BURST):
            call()

    return 1e6 * statistics.median(wall_seconds(burst, wait=False) for _ in range(30)) / _BURST


def measure() -> dict[str, float]:
    """Returns the host microseconds of a bare launch, of two of our ops and of one of torch's.

    An op costs more than a launch: it also checks its arguments, plans, and allocates its result.
    """
    x, out, weight, matrix = randn(1, 256), randn(1, 256), randn(256), randn(256, 256)
    kernel = current_device().kernels["rms_norm_bf16_8"]
    sizes = {"outer_stride": 256, "inner_stride": 0, "inner": 1, "width": 256, "padded_width": 0}
    numbers = {"epsilon": 1e-5, "weight_offset": 0.0, "fixed_scale": 0.0}
    calls: dict[str, Callable[[], object]] = {
        "a launch": partial(kernel.launch, 1, 32, out=out, x=x, weight=weight, **sizes, **numbers),
        "the RMSNorm operation": partial(rms_norm, x, weight, 1e-5),
        "the linear operation": partial(linear, x, matrix),
        "torch's x + x": partial(x.add, x),
    }
    times = {name: _microseconds(call) for name, call in calls.items()}
    print("host time: " + ", ".join(f"{name} {value:.1f} us" for name, value in times.items()))
    return times
