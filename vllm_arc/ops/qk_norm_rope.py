"""QK-norm, RoPE and the KV cache write, fused into one launch."""

from dataclasses import dataclass

import torch

from vllm_arc.device import current_device
from vllm_arc.ops.attention import check_cache
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.kv_cache_formats import KVCacheFormat, plain_arguments
from vllm_arc.ops.launch_geometry import ceil_div, divider
from vllm_arc.ops.rotary import position_arguments
from vllm_arc.ops.tensors import aligned, dense_rows


@dataclass(frozen=True, slots=True)
class RopeTables:
    """The cos and sin tables [rows, pairs] and their options, as rotary() takes them."""

    cos: torch.Tensor
    sin: torch.Tensor
    interleaved: bool = False
    axis_of_pair: torch.Tensor | None = None


@dataclass(frozen=True, slots=True)
class QKNorm:
    """The RMSNorm of each query head and each key head, with weights [D]."""

    query_weight: torch.Tensor
    key_weight: torch.Tensor
    epsilon: float
    weight_offset: float = 0.0


def qk_norm_rope_kv_write(
    cache: torch.Tensor,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: torch.Tensor,
    rope: RopeTables,
    positions: torch.Tensor | None = None,
    norms: QKNorm | None = None,
    kv_format: KVCacheFormat | None = None,
) -> torch.Tensor:
    """Normalizes and rotates the queries and keys, stores the keys and values as write_cache()
    does, and returns the queries [T, heads, D].

    Keys and values are [T, kv_heads * D]. Queries are [T, heads * D] or [T, heads, D].
    """
    _, kv_heads, page_size, content = cache.shape
    tokens, width, head_size = queries.shape[0], queries.shape[1:].numel(), content // 2
    if kv_format:
        head_size, op = kv_format.head_size, "packed_qk_norm_rope_kv_write"
        cache_arguments = {**kv_format.arguments(cache), "key_scale": kv_format.key_scale}
    else:
        check_cache(cache, head_size)
        op = "qk_norm_rope_kv_write"
        cache_arguments = {**plain_arguments(cache), "key_scale": 1.0}
    cos, sin = rope.cos, rope.sin
    weights = (norms.query_weight, norms.key_weight) if norms else (None, None)
    if not (
        keys.shape == values.shape == (tokens, kv_heads * head_size)
        and width % head_size == 0
        and slots.shape[0] <= tokens <= (cos.shape[0] if positions is None else positions.shape[-1])
        and cos.shape == sin.shape
        and 2 * cos.shape[1] <= head_size
        and all(w is None or (w.shape, w.stride()) == ((head_size,), (1,)) for w in weights)
    ):
        raise ValueError(
            f"Queries {list(queries.shape)}, keys {list(keys.shape)}, values {list(values.shape)}, "
            f"tables {list(cos.shape)}, slots and norms do not fit a cache of {list(cache.shape)}."
        )
    if cos.stride() != sin.stride() or cos.stride(1) != 1:
        cos, sin = cos.contiguous(), sin.contiguous()
    device, heads = current_device(), width // head_size
    queries = queries.reshape(tokens, heads, head_size)
    queries, keys, values = dense_rows(queries), dense_rows(keys), aligned(values)
    out = queries.new_empty((tokens, heads, head_size))
    kernel = device.kernels[instance_name(op, queries.dtype)]
    subgroups = kernel.constants["subgroups"]
    kernel.launch(
        ceil_div(tokens * (heads + kv_heads), subgroups),
        subgroups * device.manifest.subgroup_size,
        queries_out=out,
        **cache_arguments,
        queries=queries,
        keys=keys,
        values=values,
        query_weight=weights[0],
        key_weight=weights[1],
        cos=cos,
        sin=sin,
        **position_arguments(positions, rope.axis_of_pair, cos.shape[1]),
        slots=slots.contiguous(),
        query_stride=queries.stride(0),
        query_head_stride=queries.stride(1),
        key_stride=keys.stride(0),
        value_stride=values.stride(0),
        table_stride=cos.stride(0),
        page_stride=cache.stride(0),
        kv_head_stride=cache.stride(1),
        slot_stride=cache.stride(2),
        by_all_heads=divider(heads + kv_heads),
        by_page_size=divider(page_size),
        page_size=page_size,
        tokens=tokens,
        slot_count=slots.shape[0],
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        pairs=cos.shape[1],
        interleaved=rope.interleaved,
        epsilon=norms.epsilon if norms else 0.0,
        weight_offset=norms.weight_offset if norms else 0.0,
    )
    return out


def unrotated(like: torch.Tensor) -> RopeTables:
    """Returns tables with no pairs, which rotate nothing, for the tokens of `like` [T, ...]."""
    return RopeTables(*like.new_empty((2, len(like), 0)))


def write_packed(
    cache: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: torch.Tensor,
    kv_format: KVCacheFormat,
) -> None:
    """Does what write_cache() does, for a quantized cache."""
    flat = keys.flatten(1), values.flatten(1)
    qk_norm_rope_kv_write(cache, keys[:, :0], *flat, slots, unrotated(keys), kv_format=kv_format)


def transform_queries(
    cache: torch.Tensor, queries: torch.Tensor, kv_format: KVCacheFormat
) -> torch.Tensor:
    """Gives queries [T, heads, D] the transform that the cache's keys have, if any."""
    if not kv_format.transforms:
        return queries
    unused = queries[:, : cache.shape[1]].flatten(1)
    no_slots = queries.new_empty(0, dtype=torch.int64)
    return qk_norm_rope_kv_write(
        cache, queries, unused, unused, no_slots, unrotated(queries), kv_format=kv_format
    )
