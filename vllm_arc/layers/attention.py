"""Attention layers get their backend when they are made; this only reports it."""

import torch
from vllm.model_executor.layers.attention import Attention

from vllm_arc.attention.backend import ArcAttentionImpl
from vllm_arc.layers.report import Served
from vllm_arc.ops.attention import kernel_names


def bind(layer: torch.nn.Module, dtype: torch.dtype) -> Served | None:
    if not isinstance(layer, Attention):
        return None
    if isinstance(layer.impl, ArcAttentionImpl):
        return Served("attention", kernel_names(dtype, layer.head_size))
    return Served("attention", [], f"vLLM's {layer.attn_backend.get_name()}")
