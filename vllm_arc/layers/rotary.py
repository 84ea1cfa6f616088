"""RoPE, in vLLM's own models and in those that run through Transformers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import is_forward_context_available
from vllm.model_executor.layers.rotary_embedding import (
    DeepseekScalingRotaryEmbedding,
    MRotaryEmbedding,
    Phi3LongRoPEScaledRotaryEmbedding,
    RotaryEmbedding,
)

from vllm_arc.device import current_device
from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.rebinding import Rebinding
from vllm_arc.ops import reference
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.qk_norm_rope import RopeTables
from vllm_arc.ops.rotary import rotary, rotary_heads_first
from vllm_arc.patches import on_demand

Pair = tuple[torch.Tensor, torch.Tensor]
_PLAIN_ROTATIONS = (RotaryEmbedding.forward_native, DeepseekScalingRotaryEmbedding.forward_native)


@dataclass(eq=False)
class RopeOp(LayerOp):
    """Applies RoPE in vLLM's layout, in which the tokens come before the heads."""

    rope: RopeTables
    head_size: int

    def run(
        self,
        query: Tensor,  # [tokens, heads * head_size], or a view that splits those dimensions
        key: Tensor | None,  # [tokens, kv_heads * head_size], likewise
        positions: Tensor,  # int64 [tokens], or [3, tokens] for M-RoPE
    ) -> Tensor | Pair:
        """Returns the rotated query and key in their own shapes, or just the query."""
        rope = self.rope
        positions = positions.flatten() if rope.axis_of_pair is None else positions
        tokens = query.shape[0] if query.dim() < 4 else positions.shape[-1]
        q = query.reshape(tokens, -1, self.head_size)
        k = q[:, :0] if key is None else key.reshape(tokens, -1, self.head_size)
        q, k = rotary(q, k, rope.cos, rope.sin, positions, rope.interleaved, rope.axis_of_pair)
        return q.view(query.shape) if key is None else (q.view(query.shape), k.view(key.shape))

    def empty_outputs(self, query: Tensor, key: Tensor | None, positions: Tensor) -> list[Tensor]:
        return super().empty_outputs(query, key)


class HeadsFirstRopeOp(LayerOp):
    """Applies RoPE in Transformers' layout, in which the heads come before the tokens."""

    def run(
        self,
        query: Tensor,  # [1, heads, tokens, head_size]
        key: Tensor,  # [1, kv_heads, tokens, head_size]
        cos: Tensor,  # [1, tokens, rotary_dim], with two equal halves
        sin: Tensor,  # like cos
    ) -> Pair:
        return rotary_heads_first(query, key, cos, sin)

    def empty_outputs(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        # The kernel writes token by token, so its results are transposed views.
        empty = super().empty_outputs(query.transpose(1, 2), key.transpose(1, 2))
        return [x.transpose(1, 2) for x in empty]


_HEADS_FIRST = HeadsFirstRopeOp()


def _axis_of_pair(layer: Any) -> torch.Tensor:
    """Returns the M-RoPE axis (time, height or width) that gives each pair its position.

    The axes form three sections. Interleaved, they alternate until the pairs of height and width
    are used up, and time takes the rest.
    """
    sizes = torch.tensor(layer.mrope_section, device="cpu")
    axes = torch.repeat_interleave(sizes)
    if layer.mrope_interleaved:
        pairs = torch.arange(len(axes), device="cpu")
        axes = (pairs % 3).where(pairs // 3 < sizes[pairs % 3], 0)
    return axes.to(current_device().torch_device, torch.int32)


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    # Scaled variants (Llama 3, YaRN) only compute another table, so they are served too.
    multimodal = type(layer) is MRotaryEmbedding and layer.mrope_section
    if type(layer) is Phi3LongRoPEScaledRotaryEmbedding:
        # The table of the long factors follows that of the short ones, and an engine uses one.
        start = layer.original_max_position_embeddings if layer.use_long_rope else 0
        table, is_neox = layer.long_short_cos_sin_cache[start:], True
        rebinding = Rebinding.LONG_ROPE
    elif multimodal or getattr(type(layer), "forward_native", None) in _PLAIN_ROTATIONS:
        table, is_neox, rebinding = layer.cos_sin_cache, layer.is_neox_style, Rebinding.ROPE
    else:
        return None
    cos, sin = table.to(current_device().torch_device, dtype).chunk(2, dim=-1)
    axes = _axis_of_pair(layer) if multimodal else None
    op = RopeOp(RopeTables(cos, sin, not is_neox, axes), layer.head_size)

    def forward(
        positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        return (op(query, None, positions), None) if key is None else op(query, key, positions)

    rebinding.install(layer, forward)
    return LayerBinding("rotary embedding", [instance_name("rotary", dtype)], op=op)


@dataclass(frozen=True)
class _TransformersRotary:
    """Replaces `apply_rotary_pos_emb`, and calls the original where our kernel does not fit."""

    original: Callable[..., Pair]

    def __call__(self, *tensors: torch.Tensor, **options: object) -> Pair:
        # Outside vLLM's forward context the caller is Transformers itself, which keeps its own.
        q, cos = tensors[0], tensors[-1]
        ours = (
            is_forward_context_available()
            and len(tensors) == 4
            and not options
            and q.dtype == cos.dtype != torch.float32
            and (q.dim(), cos.dim(), q.shape[0]) == (4, 3, 1)
        )
        if ours:
            return _HEADS_FIRST(*tensors)
        if is_forward_context_available():
            _HEADS_FIRST.note_fallback("rotary embedding of another shape or dtype")
        return self.original(*tensors, **options)


def _is_neox(function: Callable[..., Pair]) -> bool:
    """Tests `function` on a small input, since models give one name to different rotations."""
    generator = torch.Generator().manual_seed(0)
    q, k, cos, sin = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        for shape in ((1, 2, 3, 8), (1, 1, 3, 8), (1, 3, 4), (1, 3, 4))
    )
    tensors = q, k, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
    expected = reference.rotary_heads_first(*tensors)
    try:
        torch.testing.assert_close(function(*tensors), expected)
    except (AssertionError, TypeError, RuntimeError, ValueError):
        return False
    return True


def bind_transformers(model: torch.nn.Module, dtype: torch.dtype) -> Iterator[LayerBinding]:
    """Replaces the RoPE function of each Transformers module that `model` has layers from."""
    _HEADS_FIRST.fallback = ""
    for module in on_demand.transformers_modules(model):
        function = getattr(module, "apply_rotary_pos_emb", None)
        if function is None:
            continue
        if not isinstance(function, _TransformersRotary):
            if not _is_neox(function):
                yield LayerBinding("rotary embedding", [], "torch's own operations")
                continue
            on_demand.set_transformers_rotary(module, _TransformersRotary(function))
        yield LayerBinding("rotary embedding", [instance_name("rotary", dtype)], op=_HEADS_FIRST)
