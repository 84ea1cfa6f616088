"""The three kinds of graph on a GPU: torch's native graphs, SYCL graphs and launch lists.

The graphs that are captured in one context share a memory pool.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from vllm_arc.device.graphs import Graph
from vllm_arc.device.launch_list import LaunchList, Recorder
from vllm_arc.device.memory_pool import MemoryPool, signed, unowned

__all__ = ["GpuGraph", "GpuLaunchList", "SyclGraph", "signed"]

# torch's allocator of pinned memory keeps a pointer to a graph whose capture has failed, and
# follows it whenever a queue records. Python cannot reach it, so these graphs are never freed.
_failed_pieces: list[object] = []


def _unowned_on_a_gpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_cpu else unowned(tensor)


class GpuGraph(Graph):
    """torch's own graph, which the driver records: torch.xpu.XPUGraph on Arc."""

    def __init__(
        self,
        piecewise: bool,
        new_piece: Callable[[], Any],
        pool: object,
        abandon: Callable[[], None] = lambda: None,
    ) -> None:
        """`pool` is the id of a MemoryPool, and `abandon` is that pool's method of that name."""
        super().__init__(piecewise)
        self._new_piece, self._pool, self._abandon = new_piece, pool, abandon

    @contextlib.contextmanager
    def _cleaning_up_after_a_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            _failed_pieces.append(self._piece)
            self._abandon()
            self._piece.reset()
            raise

    def _begin(self) -> None:
        self._piece = self._new_piece()
        with self._cleaning_up_after_a_failure():
            self._piece.capture_begin(pool=self._pool)

    def _end(self) -> None:
        with self._cleaning_up_after_a_failure():
            self._piece.capture_end()
        self.steps.append(self._piece.replay)

    def _alias(self, tensor: torch.Tensor) -> torch.Tensor:
        return unowned(tensor)


class _LauncherGraph(Graph):
    """A graph that our launcher records. It manages the memory pool itself."""

    def __init__(
        self,
        piecewise: bool,
        launcher: ModuleType,
        current_queue: Callable[[], int],
        pool: MemoryPool,
    ) -> None:
        super().__init__(piecewise)
        self._launcher, self._current_queue, self._pool = launcher, current_queue, pool

    def _alias(self, tensor: torch.Tensor) -> torch.Tensor:
        return unowned(tensor)


class SyclGraph(_LauncherGraph):
    """A graph that the SYCL runtime records, with whatever torch submits to the same queue."""

    def _begin(self) -> None:
        self._piece = self._launcher.SyclGraph(self._current_queue())
        self._pool.begin()

    def _end(self) -> None:
        piece, current_queue = self._piece, self._current_queue
        try:
            piece.finish()
        finally:
            self._pool.end()
        self.steps.append(lambda: piece.replay(current_queue()))


class GpuLaunchList(_LauncherGraph, LaunchList):
    """A launch list on a GPU. It holds only the addresses of its tensors, which the pool keeps."""

    runs_while_captured = True

    def _new_recorder(self) -> Recorder:
        return Recorder(self._launcher, _unowned_on_a_gpu)

    def _repeat(self, launches: list[Any]) -> Callable[[], object]:
        repeat, current_queue = self._launcher.repeat, self._current_queue
        return lambda: repeat(current_queue(), launches, False)

    def _begin(self) -> None:
        self._pool.begin()
        super()._begin()

    def _end(self) -> None:
        self._pool.end()
        super()._end()
