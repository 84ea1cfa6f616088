"""Passes that remove idle views, copies and dropout, so that the other passes see through them."""

import inspect

import torch
from torch import fx

from vllm_arc.compilation.passes.fx_utils import alike, substitute, undisturbed
from vllm_arc.layers.layer_op import LayerOp


def drop_view(node: fx.Node) -> bool:
    """Replaces x.view(...) or x.reshape(...) with x where that has the same shape and dtype."""
    if node.target not in ("view", "reshape", torch.reshape) or not alike(node, node.args[0]):
        return False
    substitute(node, node.args[0])  # type: ignore[arg-type]
    return True


def drop_copy(node: fx.Node) -> bool:
    """Uses an op's result itself, where a layer copies it into a buffer that its caller made."""
    if node.target != "copy_" or len(node.args) != 2 or node.users or not alike(*node.args):
        return False
    buffer, result = node.all_input_nodes[0], node.all_input_nodes[-1]
    if not (
        buffer.target is torch.empty_like
        and isinstance(result.target, LayerOp)
        and len(result.users) == 1
        and min(buffer.users) is node  # nodes compare by their place in the graph
    ):
        return False
    node.graph.erase_node(node)
    substitute(buffer, result)
    return True


def drop_clone(node: fx.Node) -> bool:
    """Gives ops x in place of x.clone(), which guards against layers that work in place."""
    if node.target != "clone" or not node.users:
        return False
    if not all(isinstance(user.target, LayerOp) and undisturbed(node, user) for user in node.users):
        return False
    substitute(node, node.all_input_nodes[0])
    return True


def drop_dropout(node: fx.Node) -> bool:
    """Replaces dropout(x) with x outside training, where that is what it returns."""
    if node.target is not torch.nn.functional.dropout:
        return False
    given = inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments
    if given.get("training", True):
        return False
    substitute(node, given["input"])
    return True
