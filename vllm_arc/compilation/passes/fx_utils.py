"""Helpers with which the passes inspect and rewrite FX nodes."""

import functools
import inspect
import operator
from collections import namedtuple
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from vllm_arc.layers.layer_op import LayerOp

_IN_PLACE = {
    operator.setitem,
    *(
        getattr(operator, f"i{name}")
        for name in (
            "add",
            "sub",
            "mul",
            "truediv",
            "floordiv",
            "mod",
            "pow",
            "matmul",
            "and",
            "or",
            "xor",
            "lshift",
            "rshift",
        )
    ),
}


def is_op(node: Any, kind: type[LayerOp]) -> bool:
    """Whether `node` calls an op of exactly this class."""
    return isinstance(node, fx.Node) and type(node.target) is kind


def op_of(node: fx.Node) -> Any:
    """Returns the `LayerOp` that `node` calls."""
    return node.target


@functools.cache
def _inputs_type(run: Callable[..., Any]) -> Any:
    _, *parameters = inspect.signature(run).parameters.values()
    defaults = [one.default for one in parameters if one.default is not one.empty]
    return namedtuple("Inputs", [one.name for one in parameters], defaults=defaults)


def inputs_of(node: fx.Node) -> Any:
    """Returns the arguments of `node`. An op's are a named tuple with the parameters of `run`."""
    op = node.target
    return _inputs_type(type(op).run)(*node.args) if isinstance(op, LayerOp) else node.args


def arguments_for(op: LayerOp, **inputs: object) -> tuple[Any, ...]:
    """Returns the `args` of a node that calls `op` with these inputs."""
    return tuple(_inputs_type(type(op).run)(**inputs))


def set_op(node: fx.Node, op: LayerOp, **inputs: object) -> None:
    """Makes `node` call `op` with these inputs."""
    node.target, node.args = op, arguments_for(op, **inputs)


def alike(*nodes: Any) -> bool:
    """Whether all are tensors of one shape and dtype."""
    kinds = {
        (n.meta.get("shape"), n.meta.get("dtype")) if isinstance(n, fx.Node) else (None, None)
        for n in nodes
    }
    return len(kinds) == 1 and (None, None) not in kinds


def addends(node: Any) -> tuple[Any, ...] | None:
    """Returns (a, b) if `node` is a plain a + b."""
    is_sum = isinstance(node, fx.Node) and node.target in (operator.add, torch.add, "add")
    return node.args if is_sum and len(node.args) == 2 and not node.kwargs else None


def result_of(node: Any) -> tuple[Any, Any]:
    """Returns (producer, index) if `node` is producer[index], and otherwise (None, None)."""
    is_item = isinstance(node, fx.Node) and node.target is operator.getitem
    return node.args if is_item and isinstance(node.args[1], int) else (None, None)


def may_mutate(node: fx.Node) -> bool:
    """Whether `node` might change a tensor in place. Any `torch.ops` operator might."""
    target: Any = node.target
    if isinstance(target, LayerOp) or node.op == "placeholder":
        return False
    name = target if isinstance(target, str) else target.__name__
    return (
        name.endswith("_")
        or target in _IN_PLACE
        or isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        or "out" in node.kwargs
        # As in relu(x, inplace=True).
        or (
            getattr(target, "__module__", "") == "torch.nn.functional"
            and any(v is True for v in (*node.args, *node.kwargs.values()))
        )
    )


def undisturbed(first: fx.Node, last: fx.Node) -> bool:
    """Whether nothing between the two can change a tensor, so that work may move between them."""
    node = first.next
    while node is not last and node.op != "output" and not may_mutate(node):
        node = node.next
    return node is last


def insert(
    before: fx.Node, target: Any, args: Sequence[Any], like: fx.Node | None = None
) -> fx.Node:
    """Adds a call of `target`, whose result has the shape and dtype of `like`."""
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_function", target, tuple(args), name="fused")
    node.meta = dict(like.meta) if like else {}
    return node


def erase_unused(nodes: Iterable[fx.Node]) -> None:
    """Erases those of `nodes` that have no users, and all that was computed only for them."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if not (node._erased or node.users or node.op == "placeholder" or may_mutate(node)):
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def substitute(old: fx.Node, new: fx.Node) -> None:
    """Gives the users of `old` to `new`, and erases what that leaves unused."""
    old.replace_all_uses_with(new)
    erase_unused([old])
