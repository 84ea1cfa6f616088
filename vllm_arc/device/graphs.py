"""Graphs: device work that is captured once and then replayed, in full or piecewise."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import torch

# The kinds of graph, best first, by their names in VLLM_ARC_GRAPHS.
KINDS = {"native": "native graphs", "sycl": "SYCL graphs", "list": "launch lists"}


class Graph(ABC):
    """A list of steps to replay: captured pieces, and the calls that run between them."""

    _capturing: ClassVar["Graph | None"] = None
    # Whether our launches also run while they are captured.
    runs_while_captured: ClassVar[bool] = False

    def __init__(self, piecewise: bool) -> None:
        self._piecewise = piecewise
        self._open = False
        # Whether the captured code also computes on host tensors, with the same results each time.
        self.has_host_work = False
        self.steps: list[Callable[[], object]] = []
        self._announced: Counter[Callable[[int], None]] = Counter()  # in the open piece

    @abstractmethod
    def _begin(self) -> None:
        """Starts capturing a piece."""

    @abstractmethod
    def _end(self) -> None:
        """Adds what was captured since _begin() to the steps."""

    def _alias(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a tensor at the same address, for a call between the pieces to keep."""
        return tensor

    def _set_open(self, wanted: bool) -> None:
        if self._open != wanted:
            self._open = False
            self.steps += [partial(function, count) for function, count in self._announced.items()]
            self._announced.clear()
            self._begin() if wanted else self._end()
            self._open = wanted

    def capture(self, action: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Records the work of `action`. Each replay fills the tensor that it returns."""
        if Graph._capturing is not None:
            raise RuntimeError("A graph cannot be captured inside another.")
        Graph._capturing = self
        try:
            self._set_open(True)
            return action()
        finally:
            Graph._capturing = None
            self._set_open(False)

    def replay(self) -> None:
        for step in self.steps:
            step()


def is_capturing() -> bool:
    """Returns whether work that is queued now goes into a graph."""
    return Graph._capturing is not None and Graph._capturing._open


def announce(function: Callable[[int], None]) -> None:
    """Makes each replay call `function(count)` before it queues the piece that is being captured.

    `count` is how often that piece has announced the function.
    """
    graph = Graph._capturing
    assert graph is not None
    graph._announced[function] += 1
    if graph.runs_while_captured:
        function(1)


def outside_graphs(function: Callable[..., None], *tensors: torch.Tensor | None) -> None:
    """Calls `function(*tensors)`, which no graph may capture.

    During a capture, the graph ends its current piece instead, and makes the call at each replay.
    """
    graph = Graph._capturing
    if graph is None:
        return function(*tensors)
    graph._set_open(False)
    aliases = (None if tensor is None else graph._alias(tensor) for tensor in tensors)
    graph.steps.append(partial(function, *aliases))
    graph._set_open(True)


def between_pieces(function: Callable[..., None], *tensors: torch.Tensor | None) -> None:
    """Calls `function(*tensors)`, whose launches depend on the batch.

    A full graph captures the call. A piecewise graph treats it as outside_graphs() does.
    """
    graph = Graph._capturing
    if graph is None or not graph._piecewise:
        return function(*tensors)
    outside_graphs(function, *tensors)
