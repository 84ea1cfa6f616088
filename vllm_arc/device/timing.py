"""Wall-clock timing of device work, for the `vllm-arc` command and the benchmarks."""

import time
from collections.abc import Callable, Sequence

import torch

from vllm_arc.device import current_device
from vllm_arc.device.graphs import Graph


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


def copy_bandwidth() -> float:
    """Returns a copy's bandwidth in GB/s. The data is random, as some cards compress memory."""
    source = torch.rand(1 << 25, device=current_device().torch_device)
    target = torch.empty_like(source)
    fastest = min(wall_seconds(lambda: target.copy_(source)) for _ in range(20))
    return 2 * source.nbytes / fastest / 1e9


def capture_calls(graph: Graph, calls: Sequence[Callable[[], object]]) -> None:
    """Captures calls that are only timed, so that their results do not matter."""

    def run_all() -> torch.Tensor:
        for call in calls:
            call()
        return torch.empty(0)

    graph.capture(run_all)


def replay_timer(
    calls: Sequence[Callable[[], object]], duration: float = 0.01
) -> Callable[[], float]:
    """Returns a function that replays `calls` for about `duration` seconds, and gives their mean.

    A decode-sized kernel is shorter than its launch from Python, so it is timed in a graph.
    """
    with current_device().capturing() as new_graph:
        for call in calls:
            call()  # loads the kernels, which cannot be done in a capture
        capture_calls(graph := new_graph(False), calls)
    graph.replay()
    replays = max(round(duration / wall_seconds(graph.replay)), 1)

    def replay() -> None:
        for _ in range(replays):
            graph.replay()

    # The function refers to `calls`, which keeps their tensors alive for the graph.
    return lambda: wall_seconds(replay) / (replays * len(calls))
