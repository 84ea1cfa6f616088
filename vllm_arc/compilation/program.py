"""Runs a graph by interpreting it. All values, constants too, live in one list."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx

from vllm_arc.layers.layer_op import LayerOp


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[int]
    result: int
    last_uses: list[int]  # released afterwards, so that activations do not pile up


def function_of(node: fx.Node) -> Callable[..., Any]:
    target: Any = node.target
    if node.op == "call_method":
        return lambda owner, *args, **kwargs: getattr(owner, target)(*args, **kwargs)
    return target.run if isinstance(target, LayerOp) else target


def _with_keywords(function: Callable[..., Any], names: Sequence[str]) -> Callable[..., Any]:
    """The last arguments are passed by these names."""
    first = -len(names)
    return lambda *args: function(*args[:first], **dict(zip(names, args[first:], strict=True)))


class Program:
    def __init__(
        self, nodes: Iterable[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[Any]
    ) -> None:
        """Computes `outputs` from `inputs`. Other placeholders among `nodes` are constants."""
        self._initial: list[Any] = [None] * len(inputs)
        self._slots: dict[fx.Node, int] = {node: slot for slot, node in enumerate(inputs)}
        self._steps: list[_Step] = []
        for node in nodes:
            if node in self._slots or node.op == "output":
                continue
            if node.op == "placeholder":
                self._slots[node] = self._new_slot(node.meta["constant"])
            else:
                self._slots[node] = self._add(function_of(node), node.args, node.kwargs)
        self._result = self._add(lambda *values: values, outputs, {})
        last = {slot: step for step in self._steps for slot in (*step.arguments, step.result)}
        for slot in {step.result for step in self._steps} - {self._result}:
            last[slot].last_uses.append(slot)

    def _new_slot(self, value: object = None) -> int:
        self._initial.append(value)
        return len(self._initial) - 1

    def _slot_of(self, value: Any) -> int:
        if isinstance(value, fx.Node):
            return self._slots[value]
        nodes: list[object] = []
        fx.map_arg(value, nodes.append)
        if not nodes:
            return self._new_slot(value)
        if isinstance(value, slice):
            return self._add(slice, (value.start, value.stop, value.step), {})
        container = tuple if isinstance(value, tuple) else list
        return self._add(lambda *items: container(items), value, {})

    def _add(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> int:
        arguments = [self._slot_of(value) for value in (*args, *kwargs.values())]
        function = _with_keywords(function, list(kwargs)) if kwargs else function
        self._steps.append(_Step(function, arguments, self._new_slot(), []))
        return self._steps[-1].result

    def __call__(self, *inputs: object) -> tuple[Any, ...]:
        values = self._initial.copy()
        values[: len(inputs)] = inputs
        fetch = values.__getitem__
        for function, arguments, result, last_uses in self._steps:
            values[result] = function(*map(fetch, arguments))
            for slot in last_uses:
                values[slot] = None
        return values[self._result]
