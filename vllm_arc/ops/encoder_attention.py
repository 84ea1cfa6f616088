"""Attention without a KV cache, for vision towers and text encoders, on the paged kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_arc.ops.attention import (
    PAGE_MULTIPLE,
    RaggedBatch,
    Scoring,
    kernel_names,
    ragged_paged_attention,
)
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.launch_geometry import ceil_div
from vllm_arc.ops.qk_norm_rope import RopeTables, qk_norm_rope_kv_write, unrotated


def encoder_kernels(dtype: torch.dtype, head_size: int) -> list[str]:
    """Returns the kernels of encoder_attention(): the copy into pages, and prefill."""
    return [instance_name("qk_norm_rope_kv_write", dtype), kernel_names(dtype, head_size)[0]]


def encoder_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    rope: RopeTables | None,
    starts: Tensor,
    scoring: Scoring | None = None,
    key_ranges: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Returns the attention of queries, keys and values [T, heads, D]. `rope` has a row for each
    token, and `starts` (int32 [S + 1]) holds the sequences' offsets. `key_ranges` (int32 [S] each)
    gives each sequence the first token and the number of its keys, if those are not its own.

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
    first_keys, key_counts = key_ranges or (starts[:-1], starts.diff())
    batch = RaggedBatch(key_counts, starts, first_keys[:, None] + offsets, decodes=0)
    overlapping = memory.as_strided((tokens, *shape), (row, pitch, row, 1))
    out = torch.empty_like(queries)
    ragged_paged_attention(
        out, queries, overlapping, batch, scoring or Scoring(size**-0.5, causal=False)
    )
    return out


def batched_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    unpadded: Sequence[int] | None = None,
) -> Tensor:
    """Returns the non-causal attention of queries, keys and values [batch, T, heads, D]. With
    `unpadded`, all queries of an item see only that many of its keys, which is at least one."""
    batch, tokens = queries.shape[:2]
    if unpadded is None:
        starts = torch.arange(batch + 1, dtype=torch.int32, device=queries.device) * tokens
        key_ranges = None
    else:
        # A sequence cannot have more queries than keys, so the padding's come in pieces.
        pieces = [
            (item * tokens + row, item * tokens, count)
            for item, count in enumerate(unpadded)
            for row in range(0, tokens, count)
        ]
        columns = list(zip(*pieces, (batch * tokens, 0, 0), strict=True))
        starts, firsts, counts = torch.tensor(columns, dtype=torch.int32, device=queries.device)
        key_ranges = firsts[:-1], counts[:-1]
    q, k, v = (x.flatten(0, 1) for x in (queries, keys, values))
    out = encoder_attention(q, k, v, None, starts, Scoring(scale, causal=False), key_ranges)
    return out.view(queries.shape)
