"""Passes that fuse RMSNorm with the residual add before it and the int8 quantization after it."""

import operator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from vllm_arc.compilation.passes.fx_utils import (
    addends,
    alike,
    arguments_for,
    erase_unused,
    inputs_of,
    insert,
    is_op,
    op_of,
    result_of,
    set_op,
    substitute,
    undisturbed,
)
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.linear import LinearOp
from vllm_arc.layers.norm import RMSNormOp
from vllm_arc.ops.int8_linear import Int8Weight, multiply_codes
from vllm_arc.ops.norm import rms_norm_to_int8


def fold_add(node: fx.Node) -> bool:
    """Fuses norm(x + residual), which Transformers' models write as two operations."""
    if not is_op(node, RMSNormOp) or inputs_of(node).residual is not None:
        return False
    total = inputs_of(node).x
    terms = addends(total)
    if not terms or not alike(total, *terms) or not undisturbed(total, node):
        return False
    norm, (x, residual) = op_of(node), terms
    both = insert(total, norm, arguments_for(norm, x=x, residual=residual))
    normed = insert(total, operator.getitem, (both, 0), like=node)
    summed = insert(total, operator.getitem, (both, 1), like=total)
    total.replace_all_uses_with(summed)
    substitute(node, normed)
    erase_unused([total])
    return True


@dataclass(eq=False)
class NormToInt8Op(LayerOp):
    """Computes RMSNorm, and quantizes each row of the result to int8."""

    norm: RMSNormOp
    fixed_scale: float | None  # the checkpoint's static input scale, if it has one

    def run(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, ...]:
        """Returns the codes and scales of x [..., width], and with a residual also x + residual."""
        norm = self.norm
        return rms_norm_to_int8(
            x, residual, norm.weight, norm.epsilon, norm.weight_offset, self.fixed_scale
        )


@dataclass(eq=False)
class Int8LinearOp(LayerOp):
    """Runs a W8A8 linear layer on an input that `NormToInt8Op` has already quantized."""

    linear: LinearOp

    def run(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Maps int8 codes [..., padded k], with one float32 scale for each row, to [..., n]."""
        op = self.linear
        return multiply_codes(codes, scales, op.weights[0].stored, op.bias, op.activation)


def fold_quantization(node: fx.Node) -> bool:
    """Moves a W8A8 GEMM's input quantization into the RMSNorm whose only user it is."""
    if not is_op(node, LinearOp) or len(op_of(node).weights) != 1:
        return False
    weight, normed = op_of(node).weights[0].stored, inputs_of(node).x
    source, index = result_of(normed)
    norm: Any = source if index == 0 else normed
    if not isinstance(weight, Int8Weight) or not is_op(norm, RMSNormOp) or len(normed.users) != 1:
        return False
    inputs = inputs_of(norm)
    with_residual = inputs.residual is not None
    sums = [user for user in norm.users if user is not normed] if with_residual else []
    if with_residual == (norm is normed) or any(result_of(user)[1] != 1 for user in sums):
        return False
    op = NormToInt8Op(norm.target, weight.input_scale)
    fused = insert(norm, op, arguments_for(op, x=inputs.x, residual=inputs.residual))
    for total in sums:
        total.args = (fused, 2)
    codes, scales = (insert(norm, operator.getitem, (fused, i)) for i in range(2))
    set_op(node, Int8LinearOp(op_of(node)), codes=codes, scales=scales)
    erase_unused([normed])
    return True
