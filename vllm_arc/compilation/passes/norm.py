"""RMSNorm with the residual add before it and the activation quantization after it."""

import operator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from vllm_arc.compilation.passes.fx_utils import (
    addends,
    alike,
    erase_unused,
    inputs_of,
    insert,
    is_op,
    op_of,
    result_of,
    substitute,
    undisturbed,
)
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.linear import LinearOp
from vllm_arc.layers.norm import RMSNormOp
from vllm_arc.ops.int8_linear import Int8Weight, multiply_codes
from vllm_arc.ops.norm import rms_norm_to_int8


def fold_add(node: fx.Node) -> bool:
    """norm(x + residual), as Transformers' models write it."""
    if not is_op(node, RMSNormOp) or len(node.args) != 1:
        return False
    (total,) = inputs_of(node)
    terms = addends(total)
    if not terms or not alike(total, *terms) or not undisturbed(total, node):
        return False
    both = insert(total, node.target, terms)
    normed = insert(total, operator.getitem, (both, 0), like=node)
    summed = insert(total, operator.getitem, (both, 1), like=total)
    total.replace_all_uses_with(summed)
    substitute(node, normed)
    erase_unused([total])
    return True


@dataclass(eq=False)
class NormToInt8Op(LayerOp):
    """Gives codes and scales, and with a residual the sum."""

    norm: RMSNormOp
    fixed_scale: float | None

    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        residual, by = inputs[1] if len(inputs) == 2 else None, self.norm
        return rms_norm_to_int8(
            inputs[0], residual, by.weight, by.epsilon, by.weight_offset, self.fixed_scale
        )


@dataclass(eq=False)
class Int8LinearOp(LayerOp):
    linear: LinearOp

    def run(self, *inputs: Tensor) -> Tensor:
        by = self.linear
        return multiply_codes(inputs[0], inputs[1], by.weights[0].stored, by.bias, by.activation)


def fold_quantization(node: fx.Node) -> bool:
    """A W8A8 product of a norm that nothing else uses."""
    if not is_op(node, LinearOp) or len(op_of(node).weights) != 1:
        return False
    weight, (normed,) = op_of(node).weights[0].stored, inputs_of(node)
    source, index = result_of(normed)
    norm: Any = source if index == 0 else normed
    if not isinstance(weight, Int8Weight) or not is_op(norm, RMSNormOp) or len(normed.users) != 1:
        return False
    with_residual = len(norm.args) == 2
    sums = [user for user in norm.users if user is not normed] if with_residual else []
    if with_residual == (norm is normed) or any(result_of(user)[1] != 1 for user in sums):
        return False
    fused = insert(norm, NormToInt8Op(norm.target, weight.input_scale), norm.args)
    for total in sums:
        total.args = (fused, 2)
    node.args = tuple(insert(norm, operator.getitem, (fused, i)) for i in range(2))
    node.target = Int8LinearOp(op_of(node))
    erase_unused([normed])
    return True
