"""A pass that shares a residual add and RMSNorm between the GEMVs before and after it."""

from dataclasses import dataclass

from torch import Tensor, fx

from vllm_arc.compilation.passes.fx_utils import (
    alike,
    erase_unused,
    inputs_of,
    is_op,
    op_of,
    result_of,
    set_op,
    undisturbed,
)
from vllm_arc.compilation.passes.linear import LinearPairOp
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.linear import LinearOp
from vllm_arc.layers.moe import MoEOp
from vllm_arc.layers.norm import RMSNormOp
from vllm_arc.ops.deferred_norm import DeferredNorm, NormWeights, values_of
from vllm_arc.ops.fused_gemv import fused_gemv

_NormAndSum = tuple[Tensor | DeferredNorm | None, Tensor]


@dataclass(eq=False)
class _ThenNorm(LayerOp):
    """Runs a layer, adds a residual, and returns the RMSNorm of that sum and the sum.

    Up to `max_rows` rows the norm is deferred. Above, some layer on either side of it is no GEMV.
    """

    norm: RMSNormOp
    weights: NormWeights
    max_rows: int

    def _defers(self, residual: Tensor) -> bool:
        return 0 < residual.numel() <= self.max_rows * residual.shape[-1]


@dataclass(eq=False)
class LinearThenNormOp(_ThenNorm):
    linear: LinearOp

    def run(self, x: Tensor | DeferredNorm, residual: Tensor) -> _NormAndSum:
        op = self.linear
        if not self._defers(residual):
            return self.norm.run(op.run(x), residual)  # type: ignore[return-value]
        out, _, normed = fused_gemv(
            x, op.gemv_weight, op.bias, op.activation, residual=residual, norm=self.weights
        )
        return normed, out


@dataclass(eq=False)
class MoEThenNormOp(_ThenNorm):
    moe: MoEOp

    def run(
        self,
        x: Tensor | DeferredNorm,
        router_logits: Tensor,
        shared: Tensor | None,
        shared_gate: Tensor | None,
        residual: Tensor,
    ) -> _NormAndSum:
        inputs = x, router_logits, shared, shared_gate
        if not self._defers(values_of(x)):
            return self.norm.run(self.moe.run(*inputs), residual)  # type: ignore[return-value]
        out, normed = self.moe.run_gemv(*inputs, residual, self.weights)
        return normed, out


def _max_rows(node: object) -> int:
    """Returns the most rows at which `node` is a GEMV that can take a deferred norm."""
    if any(is_op(node, kind) for kind in (LinearOp, LinearPairOp, MoEOp)):
        return op_of(node).max_fused_rows  # type: ignore[arg-type]
    return 0


def _max_producing_rows(node: object) -> int:
    """Returns the same for giving a deferred norm, which takes one launch over the whole row."""
    in_parts = is_op(node, LinearOp) and len(op_of(node).weights) > 1  # type: ignore[arg-type]
    return 0 if in_parts else _max_rows(node)


def defer_norm(node: fx.Node) -> bool:
    """Fuses norm(layer(...) + residual) into that layer and the layers that take the norm.

    The nodes are visited in order, so a norm's consumers have not become producers yet.
    """
    if not is_op(node, RMSNormOp) or op_of(node).weight is None:
        return False
    norm, (producer, residual) = op_of(node), inputs_of(node)
    if not alike(producer, residual) or any(result_of(user)[0] is None for user in node.users):
        return False
    if not _max_producing_rows(producer):
        producer, residual = residual, producer
    if producer is residual or len(producer.users) != 1 or not undisturbed(producer, node):
        return False
    max_rows = _max_producing_rows(producer)
    for normed in (user for user in node.users if result_of(user)[1] != 1):
        for consumer in normed.users:
            if not _max_rows(consumer) or normed in consumer.args[1:]:
                return False
            # A consumer may read the sum, which must then still be as the producer left it.
            max_rows = min(max_rows, _max_rows(consumer) if undisturbed(node, consumer) else 0)
    if not max_rows:
        return False
    weights = NormWeights(norm.weight, norm.epsilon, norm.weight_offset)
    kind = MoEThenNormOp if is_op(producer, MoEOp) else LinearThenNormOp
    op = kind(norm, weights, max_rows, op_of(producer))
    set_op(node, op, **inputs_of(producer)._asdict(), residual=residual)
    erase_unused([producer])
    return True
