"""Graphs on the CPU device. Its runtime has none, so they are launch lists."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm_arc.device import runtime
from vllm_arc.device.launch_list import LaunchList, Recorder

__all__ = ["CpuGraph", "Recorder"]


class CpuGraph(LaunchList):
    """A launch list that replays on the SYCL CPU queue at the address `queue`."""

    def __init__(self, piecewise: bool, queue: int) -> None:
        super().__init__(piecewise)
        self._queue = queue

    def _repeat(self, launches: list[Any]) -> Callable[[], object]:
        return partial(runtime.launcher().repeat, self._queue, launches)
