"""Attention and RMSNorm in the towers that vLLM takes from Transformers, such as Gemma 4's."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.norm import RMSNormOp
from vllm_arc.ops.attention import HEAD_SIZES
from vllm_arc.ops.encoder_attention import batched_attention, encoder_kernels
from vllm_arc.ops.kernel_lookup import instance_name

_IMPLEMENTATION = "vllm_arc"
AttentionInterface.register(
    _IMPLEMENTATION, lambda layer, *args, **kwargs: layer.arc_attention.run(layer, *args, **kwargs)
)


def _unpadded_keys(mask: Tensor, batch: int) -> list[int] | None:
    """Returns each item's number of keys, if the mask [batch, 1, queries, keys] only hides padding
    after them. The answer is kept on the mask, because reading it waits for the device."""
    if not hasattr(mask, "arc_unpadded_keys"):
        found = None
        if mask.dtype == torch.bool and mask.dim() == 4 and len(mask) == batch:
            counts = mask[:, :1, :1].sum(-1, keepdim=True)
            padding_only = torch.arange(mask.shape[-1], device=mask.device) < counts.clamp(min=1)
            found = counts.flatten().tolist() if (mask == padding_only).all() else None
        vars(mask)["arc_unpadded_keys"] = found
    return vars(mask)["arc_unpadded_keys"]


@dataclass(eq=False)
class TransformersAttentionOp(LayerOp):
    """An attention function of Transformers, which passes on to its SDPA what it cannot serve."""

    dtype: torch.dtype

    def run(
        self,
        layer: Any,
        query: Tensor,  # [batch, heads, tokens, head_size]
        key: Tensor,  # [batch, kv_heads, tokens, head_size]
        value: Tensor,  # like key
        attention_mask: Tensor | None,
        scaling: float | None = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """Returns [batch, tokens, heads, head_size], and no attention weights."""
        unpadded = None if attention_mask is None else _unpadded_keys(attention_mask, len(query))
        if (
            (attention_mask is not None and unpadded is None)
            or options.get("is_causal")
            or any(options.get(name) is not None for name in ("position_bias", "softcap"))
            or not query.shape[2:] == key.shape[2:] == value.shape[2:]
            or not query.dtype == key.dtype == value.dtype == self.dtype
        ):
            self.note_fallback("a tower's attention of another mask, shape or dtype")
            return sdpa_attention_forward(
                layer, query, key, value, attention_mask, scaling=scaling, **options
            )
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        return batched_attention(q, k, v, scaling or q.shape[-1] ** -0.5, unpadded), None


def _bind_attention(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    if not (
        "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(type(layer).forward).__code__.co_names
        and layer.config._attn_implementation == "sdpa"
        and not getattr(layer, "is_causal", True)
        and getattr(layer, "head_dim", None) in HEAD_SIZES
    ):
        return None
    # The tower keeps its own config, and so goes on building SDPA's masks.
    layer.config = copy.deepcopy(layer.config)
    layer.config._attn_implementation = _IMPLEMENTATION
    layer.arc_attention = op = TransformersAttentionOp(dtype)
    return LayerBinding("tower attention", encoder_kernels(dtype, layer.head_dim), op=op)


def _is_rms_norm(layer: Any, weight: Tensor | None, epsilon: float) -> bool:
    """Tests the layer on a small input, since models give one name to different norms."""
    like = torch.empty(8) if weight is None else weight
    x = torch.linspace(-2, 3, 2 * len(like), device=like.device).view(2, -1) * epsilon**0.5
    expected = torch.nn.functional.rms_norm(x, x.shape[1:], eps=epsilon)
    expected = expected if weight is None else expected * weight
    return torch.allclose(layer(x).float(), expected, rtol=0.01, atol=1e-4)


def _bind_norm(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    weight, epsilon = getattr(layer, "weight", None), getattr(layer, "variance_epsilon", None)
    if not (
        type(layer).__name__.endswith("RMSNorm")
        and epsilon
        and len(inspect.signature(layer.forward).parameters) == 1
        and (weight is None or (weight.dtype, weight.dim()) == (dtype, 1))
        and _is_rms_norm(layer, weight, epsilon)
    ):
        return None
    op, original = RMSNormOp(None if weight is None else weight.data, epsilon, 0.0), layer.forward

    def forward(x: Tensor) -> Any:
        if x.dtype == dtype:
            return op.run(x)
        op.note_fallback("RMSNorm of float32 inputs")
        return original(x)

    layer.forward = forward
    return LayerBinding("RMSNorm", [instance_name("rms_norm", dtype, run=8)], op=op)


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    if not type(layer).__module__.startswith("transformers.models."):
        return None
    return _bind_attention(layer, dtype) or _bind_norm(layer, dtype)
