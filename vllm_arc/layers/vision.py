"""Attention and RoPE in the towers that vLLM implements, for images and for other media."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb

from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.rebinding import Rebinding
from vllm_arc.ops.attention import HEAD_SIZES, Scoring
from vllm_arc.ops.encoder_attention import batched_attention, encoder_attention, encoder_kernels
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.qk_norm_rope import RopeTables
from vllm_arc.ops.rotary import rotary
from vllm_arc.patches import on_demand


@dataclass(eq=False)
class TowerAttentionOp(LayerOp):
    """Attends within each item of a batch, or within each window of a single packed item."""

    layer: Any  # vLLM's MMEncoderAttention
    dtype: torch.dtype

    def run(
        self,
        query: Tensor,  # [batch, tokens, heads * head_size], or with the heads split
        key: Tensor,  # [batch, tokens, kv_heads * head_size], likewise
        value: Tensor,  # like key
        cu_seqlens: Tensor | None = None,  # [windows + 1]
        max_seqlen: Tensor | None = None,
        sequence_lengths: Tensor | None = None,
    ) -> Tensor:
        layer, (batch, tokens) = self.layer, query.shape[:2]
        if (
            key.shape[1] != tokens
            or not query.dtype == key.dtype == value.dtype == self.dtype
            or (cu_seqlens is not None and batch > 1)
        ):
            self.note_fallback("a tower's attention of another shape or dtype")
            return layer.forward_native(query, key, value, cu_seqlens)
        q, k, v = (x.reshape(batch, tokens, -1, layer.head_size) for x in (query, key, value))
        if cu_seqlens is None:
            return batched_attention(q, k, v, layer.scale).view(query.shape)
        starts, scoring = cu_seqlens.to(q.device, torch.int32), Scoring(layer.scale, causal=False)
        return encoder_attention(q[0], k[0], v[0], None, starts, scoring).view(query.shape)


@dataclass(eq=False)
class TowerRopeOp(LayerOp):
    """Applies RoPE with a row of the tables for each token."""

    layer: Any  # vLLM's ApplyRotaryEmb
    dtype: torch.dtype

    def run(
        self,
        x: Tensor,  # [tokens, heads, head_size], or a batch of those
        cos: Tensor,  # [tokens, head_size / 2]
        sin: Tensor,
    ) -> Tensor:
        if x.dtype != self.dtype or cos.shape != (x.shape[-3], x.shape[-1] // 2):
            self.note_fallback("a tower's rotary embedding of another shape or dtype")
            return self.layer.forward_native(x, cos, sin)
        rows = x.flatten(0, -3)
        positions = torch.arange(len(rows), device=x.device) % len(cos)
        tables, interleaved = (cos.to(x.dtype), sin.to(x.dtype)), not self.layer.is_neox_style
        return rotary(rows, rows[:, :0], *tables, positions, interleaved)[0].view(x.shape)


def _bind_qwen_block(layer: Any, dtype: torch.dtype) -> LayerBinding:
    """Fuses RoPE into the copy of the keys and values, in the block that Qwen's towers share."""
    size = layer.hidden_size_per_attention_head
    del layer.attn, layer.apply_rotary_emb

    def forward(
        x: Tensor,  # [tokens, 1, width]
        cu_seqlens: Tensor,
        rotary_pos_emb_cos: Tensor | None,
        rotary_pos_emb_sin: Tensor | None,
        max_seqlen: Tensor | None = None,
        sequence_lengths: Tensor | None = None,
    ) -> Tensor:
        queries, keys, values = layer.qkv(x)[0].view(len(x), 3, -1, size).unbind(1)
        rope = None
        if rotary_pos_emb_cos is not None and rotary_pos_emb_sin is not None:
            rope = RopeTables(rotary_pos_emb_cos.to(dtype), rotary_pos_emb_sin.to(dtype))
        out = encoder_attention(queries, keys, values, rope, cu_seqlens.to(x.device, torch.int32))
        return layer.proj(out.view(len(x), 1, -1))[0]

    Rebinding.VISION_ATTENTION.install(layer, forward)
    return LayerBinding("vision attention", encoder_kernels(dtype, size))


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    if type(layer).__name__ == "Qwen2_5_VisionAttention":
        on_demand.interpolate_patch_positions_in_torch()
        if layer.hidden_size_per_attention_head in HEAD_SIZES:
            return _bind_qwen_block(layer, dtype)
    # A subclass that overrides the definition is left alone.
    definition = getattr(type(layer), "forward_native", None)
    if definition is not MMEncoderAttention.forward_native or layer.head_size not in HEAD_SIZES:
        return None
    op = TowerAttentionOp(layer, dtype)
    Rebinding.TOWER_ATTENTION.install(layer, op.run)
    return LayerBinding("tower attention", encoder_kernels(dtype, layer.head_size), op=op)


def bind_rope(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    if type(layer) is not ApplyRotaryEmb:
        return None
    op = TowerRopeOp(layer, dtype)
    Rebinding.TOWER_ROPE.install(layer, op.run)
    return LayerBinding("tower rotary embedding", [instance_name("rotary", dtype)], op=op)
