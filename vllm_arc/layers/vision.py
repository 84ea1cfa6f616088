"""Attention in the vision towers of Qwen3.5 and Qwen3-VL."""

from typing import Any

import torch
from torch import Tensor

from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.rebinding import Rebinding
from vllm_arc.ops.attention import kernel_names
from vllm_arc.ops.encoder_attention import encoder_attention
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.qk_norm_rope import RopeTables
from vllm_arc.patches import on_demand


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    if type(layer).__name__ != "Qwen2_5_VisionAttention":
        return None
    on_demand.interpolate_patch_positions_in_torch()
    size = layer.hidden_size_per_attention_head
    del layer.attn, layer.apply_rotary_emb

    def forward(
        x: Tensor,  # [tokens, 1, width]
        cu_seqlens: Tensor,
        rotary_pos_emb_cos: Tensor,
        rotary_pos_emb_sin: Tensor,
        **_: object,
    ) -> Tensor:
        queries, keys, values = layer.qkv(x)[0].view(len(x), 3, -1, size).unbind(1)
        rope = RopeTables(rotary_pos_emb_cos.to(dtype), rotary_pos_emb_sin.to(dtype))
        out = encoder_attention(queries, keys, values, rope, cu_seqlens)
        return layer.proj(out.view(len(x), 1, -1))[0]

    Rebinding.VISION_ATTENTION.install(layer, forward)
    return LayerBinding(
        "vision attention",
        [instance_name("qk_norm_rope_kv_write", dtype), kernel_names(dtype, size)[0]],
    )
