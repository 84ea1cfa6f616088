"""Attention without a KV cache, on the paged kernels: in vision towers and in text encoders."""

import torch
from torch import Tensor

from vllm_arc.ops.attention import PAGE_MULTIPLE, RaggedBatch, Scoring, ragged_paged_attention
from vllm_arc.ops.launch_geometry import ceil_div
from vllm_arc.ops.qk_norm_rope import RopeTables, qk_norm_rope_kv_write, unrotated


def encoder_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    rope: RopeTables | None,
    starts: Tensor,
    scoring: Scoring | None = None,
) -> Tensor:
    """Of [T, heads, D] each. `rotation` has a row for each token, and `starts` is int32 [S + 1].

    Sequences start anywhere, so the keys and values are seen as a cache with a page that starts at
    every token.
    """
    tokens, heads, size = keys.shape
    pitch = ceil_div(2 * size, 32) * 32  # heads start on cache lines
    memory = queries.new_empty((tokens + PAGE_MULTIPLE, heads, pitch))
    shape, row = (heads, PAGE_MULTIPLE, 2 * size), heads * pitch
    disjoint = memory.as_strided(
        (ceil_div(tokens, PAGE_MULTIPLE), *shape), (PAGE_MULTIPLE * row, pitch, row, 1)
    )
    slots = torch.arange(tokens, device=queries.device)
    queries = qk_norm_rope_kv_write(
        disjoint, queries, keys.flatten(1), values.flatten(1), slots, rope or unrotated(keys)
    )

    offsets = torch.arange(0, tokens, PAGE_MULTIPLE, dtype=torch.int32, device=queries.device)
    batch = RaggedBatch(starts.diff(), starts, starts[:-1, None] + offsets, decodes=0)
    overlapping = memory.as_strided((tokens, *shape), (row, pitch, row, 1))
    out = torch.empty_like(queries)
    ragged_paged_attention(
        out, queries, overlapping, batch, scoring or Scoring(size**-0.5, causal=False)
    )
    return out
