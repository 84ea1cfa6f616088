"""What passes ask of nodes, and do to them."""

import operator
from collections.abc import Iterable, Sequence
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
    return isinstance(node, fx.Node) and type(node.target) is kind


def op_of(node: fx.Node) -> Any:
    return node.target


def inputs_of(node: fx.Node) -> tuple[Any, ...]:
    return node.args


def alike(*nodes: Any) -> bool:
    """Whether all are tensors of one shape and dtype."""
    kinds = {
        (n.meta.get("shape"), n.meta.get("dtype")) if isinstance(n, fx.Node) else (None, None)
        for n in nodes
    }
    return len(kinds) == 1 and (None, None) not in kinds


def addends(node: Any) -> tuple[Any, ...] | None:
    is_sum = isinstance(node, fx.Node) and node.target in (operator.add, torch.add, "add")
    return node.args if is_sum and len(node.args) == 2 and not node.kwargs else None


def result_of(node: Any) -> tuple[Any, Any]:
    """The node with several results that this is one of, and which; or (None, None)."""
    is_item = isinstance(node, fx.Node) and node.target is operator.getitem
    return node.args if is_item and isinstance(node.args[1], int) else (None, None)


def may_mutate(node: fx.Node) -> bool:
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
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_function", target, tuple(args), name="fused")
    node.meta = dict(like.meta) if like else {}
    return node


def erase_unused(nodes: Iterable[fx.Node]) -> None:
    """And what was computed only for them."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if not (node._erased or node.users or node.op == "placeholder" or may_mutate(node)):
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def substitute(old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(new)
    erase_unused([old])
