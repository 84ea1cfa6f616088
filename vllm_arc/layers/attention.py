"""Attention layers, as the ops at which a piecewise graph is split.

The kernels are launched by the layer's attention backend, which vLLM chose when it built the layer.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.layers.attention import Attention, CrossAttention
from vllm.model_executor.layers.attention.attention import get_attention_context

from vllm_arc.attention.backend import ArcAttentionImpl
from vllm_arc.attention.mla import MLAInnerAttention
from vllm_arc.device.graphs import between_pieces
from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.rebinding import Rebinding
from vllm_arc.ops import mla
from vllm_arc.ops.attention import kernel_names, prefill_kernel
from vllm_arc.ops.encoder_attention import encoder_kernels

# An MLA step this small gains little by decompressing, so its GEMMs stay within a graph's pieces.
_ALWAYS_ABSORBED_TOKENS = 128
_LARGEST_PAGE = 256  # in tokens. Larger ones work, but the longest context may take two passes


@dataclass(eq=False)
class AttentionOpBase(LayerOp):
    layer: Any  # vLLM's Attention

    @property
    def writes_cache(self) -> bool:
        """Whether the op must write the KV cache, which a backend or another layer may do."""
        separately = not self.layer.attn_backend.forward_includes_kv_cache_update
        return separately and self.layer.kv_sharing_target_layer_name is None

    def _empty_output(self, like: Tensor) -> Tensor:
        return like.new_empty((like.shape[0], self.layer.num_heads * self.layer.head_size_v))


class AttentionOp(AttentionOpBase):
    """Writes the keys and values to the KV cache, and attends to it."""

    def run(
        self,
        query: Tensor,  # [tokens, heads * head_size]
        key: Tensor | None = None,  # [tokens, kv_heads * head_size]
        value: Tensor | None = None,  # [tokens, kv_heads * head_size_v]
    ) -> Tensor:
        """Returns [tokens, heads * head_size_v].

        A layer that shares the KV cache of another may have no key and value.
        """
        out = self._empty_output(query)
        between_pieces(self.attend, out, query, key, value)
        return out

    def empty_outputs(
        self, query: Tensor, key: Tensor | None = None, value: Tensor | None = None
    ) -> list[Tensor]:
        return [self._empty_output(query)]

    def attend(
        self, out: Tensor, query: Tensor, key: Tensor | None = None, value: Tensor | None = None
    ) -> None:
        """Fills `out`. These launches depend on the batch, so no piecewise graph holds them."""
        batch, layer, cache, slots = get_attention_context(self.layer.layer_name)
        query = query.view(-1, layer.num_heads, layer.head_size)
        if key is not None and value is not None:
            key = key.view(-1, layer.num_kv_heads, layer.head_size)
            value = value.view(-1, layer.num_kv_heads, layer.head_size_v)
            if slots is not None and self.writes_cache:
                layer.impl.do_kv_cache_update(layer, key, value, cache, slots)
        out = out.view(-1, layer.num_heads, layer.head_size_v)
        layer.impl.forward(layer, query, key, value, cache, batch, output=out)


@dataclass(eq=False)
class MLAAttentionOp(AttentionOpBase):
    """Writes each token's latent vector to the KV cache, and attends to it as key and value."""

    scratch: int = 0  # the elements that decompressed keys and values may take

    def run(
        self,
        plain: Tensor,  # [tokens, heads, nope]: the queries' part without RoPE
        rotated: Tensor,  # [tokens, heads, rope]
        latent: Tensor,  # [tokens, rank + rope]
    ) -> Tensor:
        """Returns [tokens, heads * value]."""
        if len(plain) > _ALWAYS_ABSORBED_TOKENS and self.scratch:
            (out,) = self.empty_outputs(plain, rotated, latent)
            between_pieces(self._attend_in_either_form, out, plain, rotated, latent)
            return out
        query = self.layer.weights.absorb(plain, rotated)
        mixed = torch.empty_like(query)
        between_pieces(self.attend, mixed, query, latent)
        return self.layer.weights.values_of(mixed).flatten(1)

    def empty_outputs(self, plain: Tensor, rotated: Tensor, latent: Tensor) -> list[Tensor]:
        sizes = self.layer.sizes
        return [plain.new_empty((plain.shape[0], sizes.heads * sizes.value))]

    def _write(self, latent: Tensor) -> tuple[Any, Tensor]:
        """Writes the cache, and returns the step's metadata and the cache."""
        step, layer, cache, slots = get_attention_context(self.layer.layer_name)
        if slots is not None:
            layer.impl.do_kv_cache_update(layer, *latent[:, None].chunk(2, dim=-1), cache, slots)
        return step, cache

    def attend(self, out: Tensor, query: Tensor, latent: Tensor) -> None:
        """Fills `out` for absorbed queries. Both are [tokens, heads, rank + rope]."""
        step, cache = self._write(latent)
        self.layer.impl.forward(self.layer, query, latent, latent, cache, step, output=out)

    def _attend_in_either_form(
        self, out: Tensor, plain: Tensor, rotated: Tensor, latent: Tensor
    ) -> None:
        (step, cache), weights = self._write(latent), self.layer.weights
        sizes, out = weights.sizes, out.view(*plain.shape[:2], -1)
        if step is None:  # vLLM's profiling run has no KV cache yet
            mla.touch_memory(plain, rotated, weights, self.scratch)
            out.zero_()
            return
        key = sizes, self.scratch
        if step.lengths is None:
            planned = mla.Plan(step.batch, len(out), [], self.scratch)
        elif (planned := step.plans.get(key)) is None:
            planned = mla.plan(sizes, step.batch, step.lengths, cache.shape[2], self.scratch)
            step.plans[key] = planned
        scoring = self.layer.impl.scoring(step)
        mla.latent_attention(out, plain, rotated, cache, weights, planned, scoring)


def _bind_mla(layer: MLAInnerAttention, dtype: torch.dtype) -> LayerBinding:
    sizes, names = layer.sizes, kernel_names(dtype, layer.head_size, mla=True)
    op = MLAAttentionOp(layer, mla.scratch_size(sizes, dtype, layer.longest + _LARGEST_PAGE))
    Rebinding.ATTENTION.install(layer, lambda plain, rotated, latent: op(plain, rotated, latent))
    note = "torch's batched product for the absorbed weights"
    lora = get_current_vllm_config().lora_config
    if lora and is_in_target_modules("kv_b_proj", lora.target_modules):
        op.scratch = 0  # one step's requests would each need other decompressed keys
        note += " and their LoRA, in long prefills too"
    elif decompressed := prefill_kernel(dtype, sizes.key, sizes.value):
        names.append(decompressed)
        note += ", and its matrix product to decompress long prefills"
    else:
        note += ", in long prefills too, since no kernel takes these heads decompressed"
    return LayerBinding("latent attention", names, note, op, repacked=True)


def _rebind_forward(layer: Any) -> AttentionOp:
    op, original = AttentionOp(layer), layer.forward

    def forward(query: Tensor, key: Any, value: Any, *more: Any, **options: Any) -> Tensor:
        if any(given is not None for given in (*more, *options.values())):
            return original(query, key, value, *more, **options)
        return op(query) if key is None or value is None else op(query, key, value)

    Rebinding.ATTENTION.install(layer, forward)
    return op


def _sees_spans(layer: Any) -> bool:
    """Returns whether an image's tokens attend to each other in the layer.

    Gemma 4's do only in its sliding layers. vLLM's code for it clears the other layers' spans in
    Python, which a replayed step would skip.
    """
    if not layer.use_mm_prefix:
        return False
    text = get_current_vllm_config().model_config.hf_text_config
    slides = layer.mm_prefix_clamp_sliding_window or layer.sliding_window is not None
    return slides or getattr(text, "use_bidirectional_attention", None) != "vision"


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    if not isinstance(layer, Attention):
        return None
    if isinstance(layer, MLAInnerAttention):
        return _bind_mla(layer, dtype)
    op = _rebind_forward(layer) if type(layer).forward is Attention.forward else None
    if isinstance(layer.impl, ArcAttentionImpl):
        if layer.impl.is_encoder:
            return LayerBinding("encoder attention", encoder_kernels(dtype, layer.head_size), op=op)
        kv_format, note = layer.impl.kv_format, ""
        if kv_format and kv_format.name.startswith("fp8"):
            scales = {"key_scale": layer._k_scale_float, "value_scale": layer._v_scale_float}
            layer.impl.kv_format = replace(kv_format, **scales)
            note = "scales of 1" if layer.impl.kv_format == kv_format else "the checkpoint's scales"
        what = "cross-attention" if isinstance(layer, CrossAttention) else "attention"
        what += f" over {kv_format.name}" if kv_format else ""
        layer.impl.sees_spans = _sees_spans(layer)
        what += " with bidirectional images" * layer.impl.sees_spans
        return LayerBinding(
            what, kernel_names(dtype, layer.head_size, kv_format=kv_format), note, op
        )
    return LayerBinding("attention", [], f"vLLM's {layer.attn_backend.get_name()}", op)
