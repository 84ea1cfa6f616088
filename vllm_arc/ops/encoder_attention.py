"""Attention without a KV cache, for vision towers and text encoders, on the paged kernels."""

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
    """Returns the attention of queries, keys and values [T, heads, D]. `rope` has a row for each
    token, and `starts` (int32 [S + 1]) holds the sequences' offsets.

    A sequence may start at any token, so the keys and values are viewed as a cache of overlapping
    pages, one starting at every token.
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
