"""Rotary position embedding."""

import torch

from vllm_arc import device
from vllm_arc.ops import plans
from vllm_arc.ops.tensors import dense_rows, suffix


def rotary(
    queries: torch.Tensor,
    keys: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    positions: torch.Tensor | None = None,
    interleaved: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotates the first 2 * P dimensions of queries and keys [T, heads, D].

    `cos` and `sin` are [rows, P], indexed by `positions` (int64 [T]) or, without those, by token.
    Partners are neighbours if `interleaved` (GPT-J), and P apart otherwise (NeoX).
    """
    tokens, query_heads, head_size = queries.shape
    key_tokens, key_heads, key_size = keys.shape
    rows, pairs = cos.shape
    if (
        (key_tokens, key_size) != (tokens, head_size)
        or 2 * pairs > head_size
        or sin.shape != cos.shape
        or (rows if positions is None else positions.shape[0]) < tokens
    ):
        raise ValueError(
            f"Queries {list(queries.shape)}, keys {list(keys.shape)} and tables "
            f"{list(cos.shape)} do not fit together."
        )
    if cos.stride() != sin.stride() or cos.stride(1) != 1:
        cos, sin = cos.contiguous(), sin.contiguous()
    queries, keys = dense_rows(queries), dense_rows(keys)
    queries_out, keys_out = queries.new_empty(queries.shape), keys.new_empty(keys.shape)
    on = device.current()
    lanes = on.manifest.subgroup_size
    threads = 8 * lanes
    on.kernels[f"rotary_{suffix(queries.dtype)}"].launch(
        plans.ceil_div(tokens * (query_heads + key_heads) * lanes, threads),
        threads,
        queries_out=queries_out,
        keys_out=keys_out,
        queries=queries,
        keys=keys,
        cos=cos,
        sin=sin,
        positions=None if positions is None else positions.contiguous(),
        query_token_stride=queries.stride(0),
        query_head_stride=queries.stride(1),
        key_token_stride=keys.stride(0),
        key_head_stride=keys.stride(1),
        table_stride=cos.stride(0),
        tokens=tokens,
        query_heads=query_heads,
        key_heads=key_heads,
        head_size=head_size,
        pairs=pairs,
        interleaved=interleaved,
    )
    return queries_out, keys_out
