"""Times a workload's plans from replays of graphs, with cold caches.

A decode-sized kernel is shorter than its launch from Python, so it cannot be timed eagerly.
"""

import random
from collections.abc import Callable, Sequence

import torch

from vllm_arc.device import current_device
from vllm_arc.device.graphs import Graph
from vllm_arc.device.timing import capture_calls, wall_seconds
from vllm_arc.ops.launch_geometry import ceil_div
from vllm_arc.tuning.workloads import Workload

Timer = Callable[[], float]  # each call measures anew, and returns the seconds of one op's call

_COLD_BYTES = 192 << 20  # about four times the largest last-level cache among the devices
# A sample is long enough to dwarf the wait for its end, and needs to be no longer.
_SHORTEST_SAMPLE, _LONGEST_SAMPLE = 0.5e-3, 2e-3


def cache_flusher() -> Callable[[], object]:
    """Returns a function that displaces what is in a GPU's cache. It only reads, because lines that
    wait to be written back would slow the next kernel."""
    device = current_device()
    size = min(_COLD_BYTES, device.free_memory() // 4) if device.is_gpu else 0
    return torch.rand(size // 4, device=device.torch_device).sum


class Replays:
    """Captures a workload under one plan after another. The first sets how much a sample holds."""

    def __init__(
        self, workload: Workload, new_graph: Callable[[bool], Graph], flush: Callable[[], object]
    ) -> None:
        self._new_graph, self._flush, self._bytes = new_graph, flush, workload.call_bytes
        self._calls, self._repeats = workload.calls[:1], 1
        first = self.capture()
        first()
        most = ceil_div(_COLD_BYTES, self._bytes), int(_LONGEST_SAMPLE / (seconds := first())) + 1
        self._calls = workload.calls[: min(most)]
        if self._is_cold():
            self._repeats = int(_SHORTEST_SAMPLE / (seconds * len(self._calls))) + 1
        # A pool of torch's ends with its last graph, and no graph can join it after that.
        self._first = first

    def _is_cold(self) -> bool:
        return len(self._calls) * self._bytes >= _COLD_BYTES

    def capture(self) -> Timer:
        """Returns a timer of the plan that the ops choose now."""
        calls, repeats, is_cold = self._calls, self._repeats, self._is_cold()
        flush, graph = self._flush, self._new_graph(False)

        def replay() -> None:
            for _ in range(repeats):
                graph.replay()

        def seconds() -> float:
            if not is_cold:
                flush()
            return wall_seconds(replay) / (repeats * len(calls))

        calls[0]()  # builds the kernels and oneDNN's plan, which cannot happen in a capture
        capture_calls(graph, calls)
        graph.replay()  # the first replay also uploads the graph
        return seconds


def interleaved(timers: Sequence[Timer], rounds: int) -> list[list[float]]:
    """Returns each timer's samples. They take turns in a shuffled order, so that a drifting clock
    or another program's rhythm affects all alike."""
    samples: list[list[float]] = [[] for _ in timers]
    generator = random.Random(0)
    for _ in range(rounds):
        for index in generator.sample(range(len(timers)), len(timers)):
            samples[index].append(timers[index]())
    return samples
