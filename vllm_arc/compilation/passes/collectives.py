"""A pass that sums the ranks' parts in the kernel of the RMSNorm that follows."""

from dataclasses import dataclass

from torch import Tensor, fx

from vllm_arc.compilation.passes.fx_utils import (
    erase_unused,
    inputs_of,
    is_op,
    op_of,
    set_op,
    undisturbed,
)
from vllm_arc.layers.collectives import AllReduceOp
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.norm import RMSNormOp
from vllm_arc.ops.staging import Norm, can_normalize


@dataclass(eq=False)
class AllReduceThenNormOp(LayerOp):
    reduce: AllReduceOp
    norm: RMSNormOp

    def run(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """Returns what RMSNormOp does for the sum of every rank's x [..., width]."""
        norm = Norm(self.norm.weight, self.norm.epsilon, self.norm.weight_offset)
        if not can_normalize(x, norm):
            return self.norm.run(self.reduce.run(x), residual)
        out, total = self.reduce.communicator.all_reduce_and_norm(norm, x, residual)
        return out if residual is None else (out, total)


def _passes_a_layer(first: fx.Node, last: fx.Node) -> bool:
    node = first.next
    while node is not last and not isinstance(node.target, LayerOp):
        node = node.next
    return node is not last


def fold_norm(node: fx.Node) -> bool:
    """Fuses norm(all_reduce(x) + residual), if the link has a kernel for that.

    It moves past no layer, which might have a collective of its own, since another rank may be
    serving unfused.
    """
    if not is_op(node, RMSNormOp):
        return False
    total, residual = inputs_of(node)
    if not is_op(total, AllReduceOp) or len(total.users) != 1:
        total, residual = residual, total
    if not is_op(total, AllReduceOp) or len(total.users) != 1 or total is residual:
        return False
    if not op_of(total).communicator.link.normalizes:
        return False
    if not undisturbed(total, node) or _passes_a_layer(total, node):
        return False
    op = AllReduceThenNormOp(op_of(total), op_of(node))
    set_op(node, op, x=inputs_of(total).x, residual=residual)
    erase_unused([total])
    return True
