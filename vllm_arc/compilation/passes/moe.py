"""Passes that move a MoE layer's shared experts, their gate and a multiplier into its kernels."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from vllm_arc.compilation.passes.fx_utils import (
    addends,
    alike,
    erase_unused,
    inputs_of,
    insert,
    is_op,
    op_of,
    set_op,
    substitute,
    undisturbed,
)
from vllm_arc.layers.linear import LinearOp
from vllm_arc.layers.moe import MoEOp, SharedMLP
from vllm_arc.ops.moe.expert_gemv import as_shared_experts

_SIGMOIDS = (torch.sigmoid, torch.nn.functional.sigmoid, "sigmoid")
_PRODUCTS = (operator.mul, torch.mul, "mul")


def _is_private(node: Any) -> bool:
    return isinstance(node, fx.Node) and len(node.users) == 1 and not node.kwargs


def fold_sum(node: fx.Node) -> bool:
    """Fuses moe(x) + y, in models that add their shared experts themselves, as Granite does."""
    terms = addends(node) or ()
    for moe, term in zip(terms, reversed(terms), strict=True):
        if not (is_op(moe, MoEOp) and _is_private(moe) and moe is not term):
            continue
        x, router_logits, shared, _ = inputs_of(moe)
        if shared is None and alike(moe, term, node) and undisturbed(moe, node):
            op = replace(op_of(moe), shared_scale=1.0)
            substitute(node, insert(node, op, (x, router_logits, term), like=node))
            return True
    return False


def fold_multiplier(node: fx.Node) -> bool:
    """Fuses moe(x) * a number, by scaling the weights of the routed and the shared experts."""
    if node.target not in _PRODUCTS or len(node.args) != 2 or node.kwargs:
        return False
    moe: Any
    for moe, factor in (node.args, reversed(node.args)):
        if is_op(moe, MoEOp) and _is_private(moe) and isinstance(factor, int | float):
            op = op_of(moe)
            routing = replace(op.routing, scale=op.routing.scale * factor)
            moe.target = replace(op, routing=routing, shared_scale=op.shared_scale * factor)
            substitute(node, moe)
            return True
    return False


def _without_gate(shared: Any) -> tuple[Any, Any]:
    """Returns (y, logits) if `shared` is sigmoid(logits [tokens, 1]) * y, else (shared, None)."""
    if _is_private(shared) and shared.target in _PRODUCTS:
        for gate, y in (shared.args, reversed(shared.args)):
            if _is_private(gate) and gate.target in _SIGMOIDS and isinstance(y, fx.Node):
                (logits,), (tokens, _) = gate.args, shared.meta["shape"]
                kinds = [(one.meta.get("shape"), one.meta.get("dtype")) for one in (logits, y)]
                dtype = shared.meta["dtype"]
                if kinds == [((tokens, 1), dtype), (shared.meta["shape"], dtype)]:
                    return y, logits
    return shared, None


def _as_shared_mlp(shared: Any, x: fx.Node, moe: MoEOp) -> SharedMLP | None:
    """Returns the layers that compute `shared` from x, if the expert kernels can do so instead."""
    if not is_op(shared, LinearOp) or not _is_private(shared):
        return None
    inner = inputs_of(shared).x
    if not is_op(inner, LinearOp) or not _is_private(inner) or inputs_of(inner).x is not x:
        return None
    gate_up, down = op_of(inner), op_of(shared)
    if (gate_up.activation, down.activation) != (moe.experts.activation, None):
        return None
    if gate_up.bias is not None or down.bias is not None:
        return None
    weights = as_shared_experts(moe.experts, gate_up.gemv_weight, down.gemv_weight)
    return SharedMLP(gate_up, down, weights) if weights else None


def fold_shared_experts(node: fx.Node) -> bool:
    """Fuses the sigmoid gate of the shared experts, and them too if they have the same format."""
    if not is_op(node, MoEOp) or op_of(node).dp_communicator is not None:
        return False
    x, router_logits, whole, _ = inputs_of(node)
    shared, gate = _without_gate(whole)
    mlp = _as_shared_mlp(shared, x, op_of(node))
    if gate is None and mlp is None:
        return False
    moved = [inputs_of(shared).x if mlp else whole, *([] if gate is None else [gate])]
    if not all(undisturbed(one, node) for one in moved):
        return False
    set_op(
        node,
        replace(op_of(node), shared_mlp=mlp),
        x=x,
        router_logits=router_logits,
        shared=None if mlp else shared,
        shared_gate=gate,
    )
    erase_unused([whole])
    return True
