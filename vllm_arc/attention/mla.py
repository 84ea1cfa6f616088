"""DeepSeek's multi-head latent attention (MLA) layer.

The cache holds one latent vector a token, and its rotated key. vllm_arc.ops.mla describes the two
ways in which `kv_b_proj` enters attention over it.
"""

import copy
import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper

from vllm_arc.ops.attention import MLA_HEAD_SIZE
from vllm_arc.ops.mla import AdaptedMLAWeights, MLASizes, MLAWeights


class MLAInnerAttention(Attention):
    """Owns the KV cache. vLLM takes the two halves of the latent vector for a key and a value."""

    sizes: MLASizes
    longest: int  # the most keys that one sequence has, or that a step's new tokens add up to
    weights: MLAWeights


class AbsorbedMLA(MultiHeadLatentAttentionWrapper):
    """Replaces vLLM's MLA layer. `absorb_weights` must run before the first step."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        mla_modules: Any,
        cache_config: Any = None,
        quant_config: Any = None,
        prefix: str = "",
        **_: object,
    ) -> None:
        # The base class would build vLLM's own latent attention layer.
        torch.nn.Module.__init__(self)
        size = kv_lora_rank + qk_rope_head_dim
        if mla_modules.is_sparse or size % 16 or not 64 <= size <= MLA_HEAD_SIZE:
            raise ValueError(
                "vllm-arc does not serve sparse latent attention, or a latent vector that is not a "
                f"multiple of 16 from 64 to {MLA_HEAD_SIZE}. Use a model like DeepSeek-V2-Lite."
            )
        self._heads, self._q_rank, self._rank = num_heads, q_lora_rank, kv_lora_rank
        self._query_parts = [qk_nope_head_dim, qk_rope_head_dim]
        for name in (field.name for field in dataclasses.fields(mla_modules)):
            part = getattr(mla_modules, name)
            if part is None or isinstance(part, torch.nn.Module):
                setattr(self, name, part)
        config = get_current_vllm_config()
        text_config = config.model_config.hf_text_config
        if mla_modules.rotary_emb and getattr(text_config, "rope_interleave", True) is False:
            # vLLM's DeepSeek always pairs neighbours. Its rotary layers are shared, hence the copy.
            self.rotary_emb = copy.copy(mla_modules.rotary_emb)
            self.rotary_emb.is_neox_style = True
        self.mla_attn = MLAInnerAttention(
            num_heads, size // 2, scale, 1, cache_config=cache_config, prefix=f"{prefix}.attn"
        )
        self.mla_attn.sizes = MLASizes(
            num_heads, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, v_head_dim
        )
        self.mla_attn.longest = max(
            config.model_config.max_model_len, config.scheduler_config.max_num_batched_tokens
        )

    def absorb_weights(self) -> None:
        """Hands `kv_b_proj` to the attention layer, in 16 bits.

        It applies the layer to the identity, which gives its weight in any quantization format.
        """
        like = self.kv_a_layernorm.weight
        layer, sizes = self.kv_b_proj, self.mla_attn.sizes
        base: Any = getattr(layer, "base_layer", layer)  # within a LoRA layer
        matrix = base(torch.eye(self._rank, dtype=like.dtype, device=like.device))[0].T
        if base is layer:
            self.mla_attn.weights = MLAWeights(sizes, matrix)
        else:
            a, b = layer.lora_a_stacked[0][:, 0], layer.lora_b_stacked[0][:, 0]
            indices = layer.punica_wrapper.lora_indices
            self.mla_attn.weights = AdaptedMLAWeights(sizes, matrix, a, b, indices)

    @property
    def into_latent(self) -> Tensor:
        """The keys' part of `kv_b_proj`, [heads, nope, rank], which absorbed queries go through."""
        return self.mla_attn.weights.keys

    @property
    def out_of_latent(self) -> Tensor:
        """The values' part, [heads, rank, value], which absorbed outputs go through."""
        return self.mla_attn.weights.values.mT

    def forward(
        self,
        positions: Tensor,
        hidden_states: Tensor,
        llama_4_scaling: Tensor | None = None,
        skip_o_proj: bool = False,
    ) -> Tensor:
        if self._q_rank is None:
            queries, cached = (
                self.q_proj(hidden_states)[0],
                self.kv_a_proj_with_mqa(hidden_states)[0],
            )
        else:
            both = self.fused_qkv_a_proj(hidden_states)[0]
            queries = self.q_b_proj(self.q_a_layernorm(both[:, : self._q_rank]))[0]
            cached = both[:, self._q_rank :]
        queries = queries.unflatten(1, (self._heads, -1))
        if llama_4_scaling is not None:
            queries = queries * llama_4_scaling
        plain, rotated = queries.split(self._query_parts, dim=2)
        key = cached[:, None, self._rank :]
        if self.rotary_emb is not None:
            rotated, key = self.rotary_emb(positions, rotated, key)
        latent = torch.cat([self.kv_a_layernorm(cached[:, : self._rank]), key[:, 0]], dim=1)
        out = self.mla_attn(plain, rotated, latent)
        if self.g_proj is not None:
            out = out * self.g_proj(hidden_states)[0].sigmoid()
        return out if skip_o_proj else self.o_proj(out)[0]


@functools.cache
def register() -> None:
    """Makes vLLM build `AbsorbedMLA` wherever a model asks for its MLA layer."""
    MultiHeadLatentAttentionWrapper.register_oot(
        AbsorbedMLA, name="MultiHeadLatentAttentionWrapper"
    )
