"""Attention layers. They get their backend when they are made; here they become the place where a
piecewise graph is split."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import get_attention_context

from vllm_arc.attention.backend import ArcAttentionImpl
from vllm_arc.attention.mla import MLAInnerAttention
from vllm_arc.device.graphs import between_pieces
from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.ops.attention import kernel_names
from vllm_arc.ops.kernel_lookup import instance_name


@dataclass(eq=False)
class AttentionOp(LayerOp):
    """The cache write and attention, of queries, keys and values [tokens, ...]. A layer that
    shares another's cache may have just the queries."""

    layer: Any

    @property
    def writes_cache(self) -> bool:
        separately = not self.layer.attn_backend.forward_includes_kv_cache_update
        return separately and self.layer.kv_sharing_target_layer_name is None

    def run(self, *inputs: Tensor) -> Tensor:
        (out,) = self.empty_outputs(*inputs)
        between_pieces(self.attend, out, *inputs)
        return out

    def empty_outputs(self, *inputs: Tensor) -> list[Tensor]:
        width = self.layer.num_heads * self.layer.head_size_v
        return [inputs[0].new_empty((inputs[0].shape[0], width))]

    def attend(self, out: Tensor, *inputs: Tensor) -> None:
        batch, layer, cache, slots = get_attention_context(self.layer.layer_name)
        queries = inputs[0].view(-1, layer.num_heads, layer.head_size)
        keys = values = None
        if len(inputs) == 3:
            keys = inputs[1].view(-1, layer.num_kv_heads, layer.head_size)
            values = inputs[2].view(-1, layer.num_kv_heads, layer.head_size_v)
            if slots is not None and self.writes_cache:
                layer.impl.do_kv_cache_update(layer, keys, values, cache, slots)
        out = out.view(-1, layer.num_heads, layer.head_size_v)
        layer.impl.forward(layer, queries, keys, values, cache, batch, output=out)


class MLAAttentionOp(AttentionOp):
    """Of queries [tokens, heads, size] and the tokens' own vectors [tokens, size]."""

    def empty_outputs(self, *inputs: Tensor) -> list[Tensor]:
        return [inputs[0].new_empty(inputs[0].shape)]

    def attend(self, out: Tensor, *inputs: Tensor) -> None:
        batch, layer, cache, slots = get_attention_context(self.layer.layer_name)
        halves = inputs[1][:, None].chunk(2, dim=-1)
        if slots is not None:
            layer.impl.do_kv_cache_update(layer, *halves, cache, slots)
        layer.impl.forward(layer, inputs[0], *halves, cache, batch, output=out)


def _take_over(layer: Any) -> AttentionOp:
    op, original = AttentionOp(layer), layer.forward

    def forward(query: Tensor, key: Any, value: Any, *more: Any, **options: Any) -> Tensor:
        if more or options:
            return original(query, key, value, *more, **options)
        return op(query) if key is None or value is None else op(query, key, value)

    layer.forward = forward
    return op


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    if not isinstance(layer, Attention):
        return None
    if isinstance(layer, MLAInnerAttention):
        mla = MLAAttentionOp(layer)
        layer.forward = lambda queries, latents: mla(queries, latents)
        names = kernel_names(dtype, layer.head_size, mla=True)
        note = "torch's batched product for the absorbed weights"
        return LayerBinding("latent attention", names, note, mla, repacked=True)
    op = _take_over(layer) if type(layer).forward is Attention.forward else None
    if isinstance(layer.impl, ArcAttentionImpl):
        if layer.impl.is_encoder:
            names = [
                instance_name("qk_norm_rope_kv_write", dtype),
                kernel_names(dtype, layer.head_size)[0],
            ]
            return LayerBinding("encoder attention", names, op=op)
        kv_format, note = layer.impl.kv_format, ""
        if kv_format and kv_format.name.startswith("fp8"):
            scales = {"key_scale": layer._k_scale_float, "value_scale": layer._v_scale_float}
            layer.impl.kv_format = replace(kv_format, **scales)
            note = "scales of 1" if layer.impl.kv_format == kv_format else "the checkpoint's scales"
        what = f"attention over {kv_format.name}" if kv_format else "attention"
        return LayerBinding(
            what, kernel_names(dtype, layer.head_size, kv_format=kv_format), note, op
        )
    return LayerBinding("attention", [], f"vLLM's {layer.attn_backend.get_name()}", op)
