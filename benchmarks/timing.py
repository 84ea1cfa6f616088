"""Times kernels on a warm device, with buffers rotated to defeat its cache."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from vllm_arc.device import current_device
from vllm_arc.device.gpu import GpuDevice
from vllm_arc.device.timing import wall_seconds

Call = Callable[[], torch.Tensor]

_ROTATED_BYTES = 256 << 20  # four times the largest last-level cache among the devices
_GRAPH_SECONDS = 0.002


def _is_simulated() -> bool:
    return hasattr(current_device(), "simulated")


def full_size() -> bool:
    """Returns whether cases have a card's sizes, for which the CPU device would take too long."""
    return current_device().is_gpu or _is_simulated()


def copies_for(size: int) -> int:
    """Returns how many copies of `size` bytes it takes for none to be served from a cache.

    One is enough on a simulated card, which starts every launch with empty caches.
    """
    return 1 if _is_simulated() else -(-_ROTATED_BYTES // size)


def _replay_timer(device: GpuDevice, calls: Sequence[Call]) -> Callable[[], float]:
    """Returns a function that replays `calls` as a graph and gives the seconds per call.

    A decode-sized kernel is shorter than its launch from Python, so it cannot be timed eagerly.
    """
    graph = getattr(device.api, f"{device.torch_type.upper()}Graph")()
    with device.api.graph(graph):
        for call in calls:
            call()

    def seconds() -> float:
        start, end = (device.api.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the device busy while the timed replay is submitted
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / len(calls)

    return seconds


def median_seconds(calls: Sequence[Call], duration: float = 0.1) -> float:
    """Returns the median time of one of `calls`, which do the same work on different buffers.

    They run for `duration` seconds to warm up, because an idle Arc has a quarter of its clock, and
    for as long again to be measured.
    """
    device = current_device()
    calls[0]()

    def launched() -> float:
        return wall_seconds(lambda: [call() for call in calls]) / len(calls)

    timer, rough = launched, launched()
    if isinstance(device, GpuDevice):
        repeats = max(int(_GRAPH_SECONDS / (rough * len(calls))), 1)
        try:
            timer = _replay_timer(device, [*calls] * repeats)
        except RuntimeError as error:
            print(f"Graph capture failed, so this time includes launching: {error}")

    def sample(min_samples: int) -> list[float]:
        samples: list[float] = []
        end = time.perf_counter() + duration
        while len(samples) < min_samples or time.perf_counter() < end:
            samples.append(timer())
        return samples

    sample(1)
    return statistics.median(sample(3))
