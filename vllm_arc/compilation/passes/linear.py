"""Passes that move a bias or a gated activation into the epilogue of a GEMM."""

from dataclasses import replace

from torch import fx

from vllm_arc.compilation.passes.fx_utils import addends, alike, inputs_of, is_op, op_of, substitute
from vllm_arc.layers.activation import GatedActivationOp
from vllm_arc.layers.linear import LinearOp


def _has_free_epilogue(node: fx.Node) -> bool:
    """Whether `node` is a GEMM that has no activation yet, and only one user."""
    return is_op(node, LinearOp) and len(node.users) == 1 and op_of(node).activation is None


def fold_bias(node: fx.Node) -> bool:
    """Fuses linear(x) + bias, in models that add the bias themselves."""
    terms = addends(node) or ()
    for gemm, term in zip(terms, reversed(terms), strict=True):
        bias = getattr(term, "meta", {}).get("constant")
        if bias is None or not _has_free_epilogue(gemm) or op_of(gemm).bias is not None:
            continue
        fits = (bias.shape, bias.dtype) == (gemm.meta["shape"][-1:], gemm.meta["dtype"])
        if fits and alike(gemm, node):
            gemm.target = replace(op_of(gemm), bias=bias.contiguous())
            substitute(node, gemm)
            return True
    return False


def fold_activation(node: fx.Node) -> bool:
    """Fuses gated_activation(linear(x))."""
    if not is_op(node, GatedActivationOp):
        return False
    gemm = inputs_of(node).x
    if not _has_free_epilogue(gemm) or len(op_of(gemm).weights) != 1:
        return False
    gemm.target = replace(op_of(gemm), activation=op_of(node).activation)
    gemm.meta = node.meta
    substitute(node, gemm)
    return True
