"""The per-head norms, rotary embedding and cache write before attention, as one launch; and a
gate after it, as its epilogue.

Models reach the same thing through many different views. Instead of matching those, the pass sends
a tensor of indices through them, and looks at where the indices end up.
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
    substitute,
    undisturbed,
)
from vllm_arc.compilation.program import function_of
from vllm_arc.layers.attention import AttentionOp
from vllm_arc.layers.norm import RMSNormOp
from vllm_arc.layers.rotary import HeadsFirstRopeOp, RopeOp
from vllm_arc.ops.qk_norm_rope import QKNorm, RopeTables, qk_norm_rope_kv_write

# These keep every element. Slices do not, and could keep all of the traced step but not of others.
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous")
_PERMUTATIONS = ("transpose", "permute")


@dataclass(eq=False)
class FusedAttentionOp(AttentionOp):
    """Of projected queries, keys and values, and then the positions; or, without a `rotation`,
    Transformers' cosines and sines of each token. If `gated`, the output gates come last."""

    rope: RopeTables | None
    norms: QKNorm | None
    gated: bool = False

    def empty_outputs(self, *inputs: Tensor) -> list[Tensor]:
        return super().empty_outputs(inputs[2])

    def attend(self, out: Tensor, *inputs: Tensor) -> None:
        batch, layer, cache, slots = get_attention_context(self.layer.layer_name)
        if batch is None or slots is None:  # measuring memory, before there is a cache
            out.zero_()
            return
        heads = len(out), -1, layer.head_size
        q, k, v = inputs[0].reshape(heads), *(x.reshape(len(out), -1) for x in inputs[1:3])
        gates = inputs[-1].reshape(heads) if self.gated else None
        if self.rope:
            rope, positions = self.rope, inputs[3]
        else:
            cos, sin = (table[0, :, : table.shape[2] // 2] for table in inputs[3:5])
            rope, positions = RopeTables(cos, sin), None
        q = qk_norm_rope_kv_write(
            cache, q, k, v, slots, rope, positions, self.norms, layer.impl.kv_format
        )
        layer.impl.attend(out.view(q.shape), q, cache, batch, gates)


@dataclass
class _Path:
    """From a projection to attention's queries or keys."""

    source: fx.Node
    steps: list[fx.Node]
    rotary: fx.Node
    norm: RMSNormOp | None


def _follow(node: Any, index: int, head_size: int) -> _Path | None:
    """Back from attention's input `index`, through nodes that nothing else uses."""
    steps: list[fx.Node] = []
    rotary = norm = None
    while len(node.users) == 1:
        producer, which = result_of(node)
        if node.op == "call_method" and node.target in (*_RESHAPES, *_PERMUTATIONS):
            earlier = node.args[0]
        elif (
            not rotary
            and which == index
            and (is_op(producer, RopeOp) or is_op(producer, HeadsFirstRopeOp))
        ):
            rotary, earlier = producer, producer.args[index]
        elif rotary and not norm and is_op(node, RMSNormOp) and node.meta["shape"][-1] == head_size:
            norm, earlier = node.target, node.args[0]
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
    if not is_op(node, AttentionOp) or not op_of(node).writes_cache or len(node.args) != 3:
        return False
    layer, inputs = op_of(node).layer, inputs_of(node)
    q, k = (_follow(inputs[index], index, layer.head_size) for index in range(2))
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
    node.target = FusedAttentionOp(layer, getattr(rotary, "rope", None), norms)
    node.args = (q.source, k.source, inputs[2], *q.rotary.args[2:])
    erase_unused(inputs[:2])
    return True


def fold_gate(node: fx.Node) -> bool:
    """attention * sigmoid(gates)"""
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
    attention.target = replace(op_of(attention), gated=True)
    attention.args = (*attention.args, gates)
    substitute(node, attention)
    return True
