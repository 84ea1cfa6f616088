"""Graphs on the CPU device, whose runtime has none: a list of our launches and torch's operations,
repeated on the same tensors. Nothing else of the Python code runs again, as on a GPU."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_arc.device import runtime
from vllm_arc.device.graphs import Graph

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty, _aten.empty_like, _aten.new_empty, _aten.empty_strided)


def _storages(values: object) -> set[int]:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


def _repeat_into(call: Callable[[], Any], results: list[torch.Tensor]) -> None:
    for result, fresh in zip(results, tree_leaves(call()), strict=True):
        result.copy_(fresh)


class Recorder(TorchDispatchMode):
    """Lists our launches, without running them, and those of torch's operations that compute."""

    def __init__(self) -> None:
        super().__init__()
        self.work: list[Any] = []

    def __enter__(self) -> "Recorder":
        runtime.launcher().record_into(self.work)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        runtime.launcher().record_into(None)
        super().__exit__(*error)

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.namespace != "aten":
            raise RuntimeError(f"{function} may depend on more than its arguments")
        call = partial(function, *args, **(kwargs or {}))
        result = call()
        if not all(isinstance(leaf, torch.Tensor | None) for leaf in tree_leaves(result)):
            raise RuntimeError(f"{function} reads a value back to the host")
        if function._schema.is_mutable:
            self.work.append(call)
        elif function.overloadpacket not in _ALLOCATIONS and _storages(result) - _storages(args):
            self.work.append(partial(_repeat_into, call, tree_leaves(result)))
        return result


class CpuGraph(Graph):
    def __init__(self, piecewise: bool, queue: int) -> None:
        super().__init__(piecewise)
        self._queue = queue

    def _begin(self) -> None:
        self._recorder = Recorder().__enter__()

    def _end(self) -> None:
        self._recorder.__exit__(None, None, None)
        repeat = partial(runtime.launcher().repeat, self._queue)
        for is_torch, group in groupby(self._recorder.work, callable):
            work = list(group)
            self.steps += work if is_torch else [partial(repeat, work)]
