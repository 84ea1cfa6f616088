"""Launch lists: graphs that need no support from a driver.

A launch list records our kernel launches and torch's operations, and repeats them on the same
memory. C++ repeats each run of consecutive launches. As with a driver's graph, no other Python code
runs again.
"""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import groupby
from types import ModuleType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_arc.device import runtime
from vllm_arc.device.graphs import Graph

_aten = torch.ops.aten
ALLOCATION_OPS = (_aten.empty, _aten.empty_like, _aten.new_empty, _aten.empty_strided)
# These are repeated through their `out` forms, which saves a copy.
_WRITE_IN_PLACE = (
    *(op.default for op in (_aten.mm, _aten.addmm, _aten.bmm, _aten._int_mm, _aten.linear)),
    *(op.default for op in (_aten.sigmoid, _aten.cat)),
    *(op.Tensor for op in (_aten.add, _aten.mul)),
)


def _tensors(values: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _storages(values: object) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in _tensors(values)}


def _repeat_into(call: Callable[[], Any], results: list[torch.Tensor]) -> None:
    """Calls `call`, and copies what it returns into `results`."""
    for result, fresh in zip(results, _tensors(call()), strict=True):
        result.copy_(fresh)


def _repetition(function: Any, args: Any, kwargs: Any, result: Any) -> Callable[[], object]:
    """Returns a function that repeats a torch operation and writes into the same `result`."""
    if function._schema.is_mutable:
        return partial(function, *args, **kwargs)
    # With a bias and more dimensions, linear's `out` form would round twice.
    rounds_alike = function is not _aten.linear.default or args[0].dim() == 2 or not args[2:]
    if function in _WRITE_IN_PLACE and rounds_alike:
        return partial(function.overloadpacket.out, *args, **kwargs, out=result)
    return partial(_repeat_into, partial(function, *args, **kwargs), _tensors(result))


class Recorder(TorchDispatchMode):
    """Records in `work` our launches, and those of torch's operations that compute.

    Without `alias`, the list keeps its tensors alive, and our launches do not run while they are
    recorded. With it, the list holds only what `alias` makes of each tensor, and our launches do
    run. A GPU needs that, because a torch operation there must not index by unwritten values.

    With `has_host_work`, an operation on host tensors may return a Python value.
    """

    has_host_work = False

    def __init__(
        self,
        launcher: ModuleType | None = None,
        alias: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        super().__init__()
        self._launcher, self._alias = launcher or runtime.launcher(), alias
        self.work: list[Any] = []

    def __enter__(self) -> "Recorder":
        self._launcher.record_into(self.work, live=self._alias is not None)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._launcher.record_into(None)
        super().__exit__(*error)

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.namespace != "aten":
            raise RuntimeError(f"{function} may depend on more than its arguments")
        result = function(*args, **(kwargs or {}))
        on_a_gpu = not all(tensor.is_cpu for tensor in _tensors(args))
        if self.has_host_work and not on_a_gpu:
            results = _tensors(result)
            if function.overloadpacket in ALLOCATION_OPS and not self._alias:
                result.zero_()  # a launch that is not run leaves this, and it may be an index
            # On the CPU device, nothing tells the host's tensors from the device's.
            if not results or (self._alias and all(tensor.is_cpu for tensor in results)):
                return result
        for leaf in tree_leaves(result):
            if leaf is not None and (not torch.is_tensor(leaf) or (on_a_gpu and leaf.is_cpu)):
                raise RuntimeError(f"{function} reads a value back to the host")
        if function._schema.is_mutable:
            computes = torch.Tag.inplace_view not in function.tags
        else:
            is_new = bool(_storages(result) - _storages(args))
            computes = is_new and function.overloadpacket not in ALLOCATION_OPS
        if computes:
            # The list keeps views, so that reshaping a tensor in place later does not affect it.
            keep = self._alias or _aten.alias.default
            kept = tree_map_only(torch.Tensor, keep, (args, kwargs or {}, result))
            self.work.append(_repetition(function, *kept))
        return result


class LaunchList(Graph):
    """A graph whose pieces a Recorder captures."""

    _recorder: Recorder

    def _new_recorder(self) -> Recorder:
        return Recorder()

    @abstractmethod
    def _repeat(self, launches: list[Any]) -> Callable[[], object]:
        """Returns the step that repeats this run of our launches."""

    def _begin(self) -> None:
        self._recorder = self._new_recorder()
        self._recorder.has_host_work = self.has_host_work
        self._recorder.__enter__()

    def _end(self) -> None:
        self._recorder.__exit__(None, None, None)
        for is_torch, group in groupby(self._recorder.work, callable):
            work = list(group)
            self.steps += work if is_torch else [self._repeat(work)]
