"""Wall-clock timing of device work, for `vllm-arc bench` and the benchmarks."""

import time
from collections.abc import Callable

from vllm_arc.device import current_device


def wall_seconds(action: Callable[[], object], wait: bool = True) -> float:
    """Returns how long `action` takes on an idle device.

    With `wait`, that includes the work that it queues. Without, it is only the host's time.
    """
    device = current_device()
    device.synchronize()
    start = time.perf_counter()
    action()
    if wait:
        device.synchronize()
    return time.perf_counter() - start
