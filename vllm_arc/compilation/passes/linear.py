"""Passes that move a bias, a gated activation or a small second projection into a GEMM."""

import operator
from dataclasses import dataclass, replace

from torch import Tensor, fx

from vllm_arc.compilation.passes.fx_utils import (
    addends,
    alike,
    inputs_of,
    insert,
    is_op,
    op_of,
    substitute,
    undisturbed,
)
from vllm_arc.layers.activation import GatedActivationOp
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.linear import LinearOp
from vllm_arc.ops.deferred_norm import DeferredNorm
from vllm_arc.ops.fused_gemv import suits_side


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


@dataclass(eq=False)
class LinearPairOp(LayerOp):
    """Runs two linear layers on one input. For a few rows they share a launch."""

    main: LinearOp
    side: LinearOp  # a small 16-bit weight, with no bias or activation
    max_fused_rows: int

    def run(self, x: Tensor | DeferredNorm) -> tuple[Tensor, Tensor | None]:
        main, side = self.main, self.side
        if isinstance(x, Tensor) and not 0 < x.numel() <= self.max_fused_rows * x.shape[-1]:
            return main.run(x), side.run(x)
        return main.run_fused(x, side.gemv_weight)


def fold_side_projection(node: fx.Node) -> bool:
    """Moves a small 16-bit linear layer into the launch of a larger one that has the same input."""
    if not is_op(node, LinearOp) or not suits_side((side := op_of(node)).gemv_weight):
        return False
    if side.bias is not None or side.activation is not None:
        return False
    x = inputs_of(node).x
    for other in x.users:
        if not is_op(other, LinearOp) or not (main := op_of(other)).max_fused_rows:
            continue
        first, last = sorted((node, other))
        if main.weights[0].n > side.weights[0].n and undisturbed(first, last):
            pair = insert(first, LinearPairOp(main, side, main.max_fused_rows), (x,))
            results = [
                insert(first, operator.getitem, (pair, i), like=old)
                for i, old in enumerate((other, node))
            ]
            substitute(other, results[0])
            substitute(node, results[1])
            return True
    return False
