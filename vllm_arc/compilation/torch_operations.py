"""Finds what a fused model still computes with torch, so that the start-up log can name it.

The walk over a model's layers cannot see this. It is written in the `forward` of a layer that holds
others, as Granite's residual multiplier is.
"""

import operator
from collections import Counter

import torch
from torch import fx

from vllm_arc.compilation.passes.fx_utils import may_mutate
from vllm_arc.layers.layer_op import LayerOp


def _name(node: fx.Node) -> str:
    """Returns the operation's name, which is the same for `x *= y` as for `x * y`."""
    name = node.target if isinstance(node.target, str) else node.target.__name__
    return name.removeprefix("i") if hasattr(operator, name) and may_mutate(node) else name


def _is_tensor(node: fx.Node) -> bool:
    return "dtype" in node.meta


def _computes(node: fx.Node) -> bool:
    """Whether `node` makes torch launch a kernel, as no view, size or allocation does."""
    if node.op not in ("call_function", "call_method") or isinstance(node.target, LayerOp):
        return False
    name, inputs = _name(node), node.all_input_nodes
    if "empty" in name or node.target is getattr:
        return False
    if node.target is operator.getitem:  # Only an index that is a tensor gathers.
        return any(map(_is_tensor, inputs[1:]))
    operation = getattr(torch.ops.aten, name, None)
    may_be_view = operation and any(getattr(operation, o).is_view for o in operation.overloads())
    if may_be_view or name in ("float", "half", "bfloat16", "type", "type_as"):
        return _is_tensor(node) and node.meta["dtype"] != inputs[0].meta.get("dtype")
    returns_tensors = any(u.target is operator.getitem and _is_tensor(u) for u in node.users)
    return _is_tensor(node) or returns_tensors or may_mutate(node)


def count(graph: fx.Graph) -> Counter[str]:
    """Returns how often a step of `graph` calls each of torch's operations that compute."""
    return Counter(_name(node) for node in graph.nodes if _computes(node))
