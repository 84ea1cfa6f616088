"""Passes that fuse QK-norm, RoPE and the KV cache write into one launch before attention, and a
sigmoid output gate into attention's epilogue.

Models put many different views between these operations. Instead of matching each spelling, the
pass sends a tensor of indices through the views, and checks that the indices stay in order.
"""

import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx
from vllm.model_executor.layers.attention.attention import get_attention_context

from vllm_arc.attention.backend import ArcAttentionImpl
from vllm_arc.compilation.passes.fx_utils import (
    alike,
    erase_unused,
    inputs_of,
    is_op,
    op_of,
    result_of,
    set_op,
    substitute,
    undisturbed,
)
from vllm_arc.compilation.program import function_of
from vllm_arc.device.graphs import between_pieces
from vllm_arc.layers.attention import AttentionOp, AttentionOpBase
from vllm_arc.layers.norm import RMSNormOp
from vllm_arc.layers.rotary import HeadsFirstRopeOp, RopeOp
from vllm_arc.ops.qk_norm_rope import QKNorm, RopeTables, qk_norm_rope_kv_write

# These keep every element. Slices do not, and could keep all of the traced step but not of others.
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous")
_PERMUTATIONS = ("transpose", "permute")


@dataclass(eq=False)
class FusedAttentionOp(AttentionOpBase):
    """Runs QK-norm, RoPE and the KV cache write in one launch, and then attention."""

    rope: RopeTables | None  # None if each step passes its own cos and sin
    norms: QKNorm | None
    gated: bool = False  # whether each step passes gates

    def run(
        self,
        query: Tensor,  # any shape that holds [tokens, heads, head_size] in that order
        key: Tensor,  # likewise, [tokens, kv_heads, head_size]
        value: Tensor,  # [tokens, kv_heads * head_size]
        positions: Tensor | None = None,  # int64 [tokens] or [axes, tokens], with `rope`
        cos: Tensor | None = None,  # [1, tokens, rotary_dim], without `rope`
        sin: Tensor | None = None,  # like cos
        gates: Tensor | None = None,  # like query, before the sigmoid
    ) -> Tensor:
        """Returns [tokens, heads * head_size]."""
        out = self._empty_output(value)
        between_pieces(self.attend, out, query, key, value, positions, cos, sin, gates)
        return out

    def empty_outputs(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Tensor | None
    ) -> list[Tensor]:
        return [self._empty_output(value)]

    def attend(
        self,
        out: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        positions: Tensor | None = None,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
        gates: Tensor | None = None,
    ) -> None:
        batch, layer, cache, slots = get_attention_context(self.layer.layer_name)
        if batch is None or slots is None:  # vLLM's profiling run has no KV cache yet
            out.zero_()
            return
        tokens, rope = len(out), self.rope
        heads = tokens, -1, layer.head_size
        q, k, v = query.reshape(heads), key.reshape(tokens, -1), value.reshape(tokens, -1)
        gates = None if gates is None else gates.reshape(heads)
        if rope is None:
            assert cos is not None and sin is not None
            pairs = cos.shape[2] // 2
            rope = RopeTables(cos[0, :, :pairs], sin[0, :, :pairs])
        q = qk_norm_rope_kv_write(
            cache, q, k, v, slots, rope, positions, self.norms, layer.impl.kv_format
        )
        layer.impl.attend(out.view(q.shape), q, cache, batch, gates)


@dataclass
class _Path:
    """The nodes that lead from a projection to attention's query or key."""

    source: fx.Node
    steps: list[fx.Node]
    rotary: fx.Node
    norm: RMSNormOp | None


def _rotates_query_and_key(node: Any) -> bool:
    is_rope = is_op(node, RopeOp) or is_op(node, HeadsFirstRopeOp)
    return is_rope and inputs_of(node).key is not None


def _follow(node: Any, name: str, head_size: int) -> _Path | None:
    """Walks back from attention's input `name`, through nodes that nothing else uses."""
    index = ("query", "key").index(name)  # among RoPE's results
    steps: list[fx.Node] = []
    rotary = norm = None
    while len(node.users) == 1:
        producer, which = result_of(node)
        if node.op == "call_method" and node.target in (*_RESHAPES, *_PERMUTATIONS):
            earlier = node.args[0]
        elif not rotary and which == index and _rotates_query_and_key(producer):
            rotary, earlier = producer, getattr(inputs_of(producer), name)
        elif rotary and not norm and is_op(node, RMSNormOp) and node.meta["shape"][-1] == head_size:
            norm, earlier = node.target, inputs_of(node).x
        else:
            break
        steps.insert(0, node)
        node = earlier
    return _Path(node, steps, rotary, norm) if rotary and len(rotary.users) == 2 else None


def _keeps_order(path: _Path, head_size: int) -> bool:
    """Whether the source is in [token, head, dimension] order, and each step sees it as that."""
    shape = path.source.meta["shape"]
    ordered = torch.arange(math.prod(shape), device="cpu")
    heads, indices = ordered.view(-1, head_size), ordered.view(shape)
    tokens = next(iter(path.source.graph.nodes)).meta["example"]
    for step in path.steps:
        if step.meta["dtype"] != path.source.meta["dtype"]:
            return False
        if step.target in _RESHAPES:
            indices = indices.reshape(step.meta["shape"])
        elif step.target in _PERMUTATIONS:
            if step.all_input_nodes != [step.args[0]]:
                return False
            indices = function_of(step)(indices, *step.args[1:], **step.kwargs)
        elif is_op(step, RMSNormOp):
            rows = indices.flatten(0, -2)
            if not torch.equal(rows[rows[:, 0].argsort()], heads):
                return False
        else:
            seen = indices[0].transpose(0, 1) if is_op(path.rotary, HeadsFirstRopeOp) else indices
            if len(seen) != tokens or not torch.equal(seen.flatten(), ordered):
                return False
            if is_op(path.rotary, HeadsFirstRopeOp) and seen.shape[-1] != head_size:
                return False
    return torch.equal(indices.flatten(), ordered)


def _head_norms(query: RMSNormOp | None, key: RMSNormOp | None) -> QKNorm | None:
    if not query or not key or query.weight is None or key.weight is None:
        return None
    if (query.epsilon, query.weight_offset) != (key.epsilon, key.weight_offset):
        return None
    return QKNorm(query.weight, key.weight, query.epsilon, query.weight_offset)


def fold_qk_norm_rope(node: fx.Node) -> bool:
    """Fuses attention(rope(norm(q), norm(k)), v), with or without the norms."""
    if not is_op(node, AttentionOp) or not op_of(node).writes_cache:
        return False
    layer, inputs = op_of(node).layer, inputs_of(node)
    if inputs.key is None or inputs.value is None:
        return False
    q = _follow(inputs.query, "query", layer.head_size)
    k = _follow(inputs.key, "key", layer.head_size)
    if not (q and k and q.rotary is k.rotary and isinstance(layer.impl, ArcAttentionImpl)):
        return False
    if layer.impl.is_encoder:
        return False
    norms, rotary = _head_norms(q.norm, k.norm), op_of(q.rotary)
    if not (
        (norms or not (q.norm or k.norm))
        and getattr(rotary, "head_size", layer.head_size) == layer.head_size == layer.head_size_v
        and all(_keeps_order(p, layer.head_size) and undisturbed(p.steps[0], node) for p in (q, k))
        and undisturbed(q.rotary, node)
    ):
        return False
    op = FusedAttentionOp(layer, getattr(rotary, "rope", None), norms)
    given = inputs_of(q.rotary)
    angles = {"positions": given.positions} if op.rope else {"cos": given.cos, "sin": given.sin}
    set_op(node, op, query=q.source, key=k.source, value=inputs.value, **angles)
    erase_unused([inputs.query, inputs.key])
    return True


def fold_gate(node: fx.Node) -> bool:
    """Fuses attention * sigmoid(gates)."""
    if node.target not in (operator.mul, torch.mul) or len(node.args) != 2 or node.kwargs:
        return False
    attention, sigmoid = inputs_of(node)
    if not (
        is_op(attention, FusedAttentionOp)
        and not op_of(attention).gated
        and len(attention.users) == 1
        and getattr(sigmoid, "target", None) in (torch.sigmoid, "sigmoid")
        and alike(node, attention, sigmoid, *sigmoid.args)
    ):
        return False
    # A reshape of strided gates would be a copy.
    (gates,) = sigmoid.args
    while gates.target in ("reshape", "view") and gates.args[0].meta["dtype"] == node.meta["dtype"]:
        gates = gates.args[0]
    if not (undisturbed(gates, attention) and undisturbed(attention, node)):
        return False
    inputs = inputs_of(attention)._replace(gates=gates)
    set_op(attention, replace(op_of(attention), gated=True), **inputs._asdict())
    substitute(node, attention)
    return True
