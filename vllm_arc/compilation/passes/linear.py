"""Epilogues of products."""

from dataclasses import replace

from torch import fx

from vllm_arc.compilation.passes.fx_utils import addends, alike, inputs_of, is_op, op_of, substitute
from vllm_arc.layers.activation import GatedActivationOp
from vllm_arc.layers.linear import LinearOp


def _is_private_product(node: fx.Node) -> bool:
    return is_op(node, LinearOp) and len(node.users) == 1 and op_of(node).activation is None


def fold_bias(node: fx.Node) -> bool:
    """linear(x) + bias, in models that add it themselves."""
    terms = addends(node) or ()
    for product, term in zip(terms, reversed(terms), strict=True):
        bias = getattr(term, "meta", {}).get("constant")
        if bias is None or not _is_private_product(product) or op_of(product).bias is not None:
            continue
        fits = (bias.shape, bias.dtype) == (product.meta["shape"][-1:], product.meta["dtype"])
        if fits and alike(product, node):
            product.target = replace(op_of(product), bias=bias.contiguous())
            substitute(node, product)
            return True
    return False


def fold_activation(node: fx.Node) -> bool:
    """gated_activation(linear(x))"""
    if not is_op(node, GatedActivationOp):
        return False
    (product,) = inputs_of(node)
    if not _is_private_product(product) or len(op_of(product).weights) != 1:
        return False
    product.target = replace(op_of(product), activation=op_of(node).activation)
    product.meta = node.meta
    substitute(node, product)
    return True
