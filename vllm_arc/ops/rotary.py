"""Rotary position embedding (RoPE)."""

import torch

from vllm_arc.device import current_device
from vllm_arc.ops import launch_geometry
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.tensors import dense_rows

_SUBGROUPS = 8


def _shape_error(queries: torch.Tensor, keys: torch.Tensor, cos: torch.Tensor) -> ValueError:
    return ValueError(
        f"Queries {list(queries.shape)}, keys {list(keys.shape)} and tables {list(cos.shape)} do "
        "not fit together."
    )


def position_arguments(
    positions: torch.Tensor | None, axis_of_pair: torch.Tensor | None, pairs: int
) -> dict[str, object]:
    """Returns the kernel arguments that choose a table row: see csrc/fused/cos_sin_index.hpp."""
    if positions is None or positions.numel() == positions.shape[-1]:
        return {
            "positions": None if positions is None else positions.contiguous(),
            "axis_stride": 0,
        }
    if axis_of_pair is None or axis_of_pair.shape != (pairs,):
        raise ValueError(
            f"Positions along {len(positions)} axes need an axis for each of {pairs} pairs."
        )
    positions = dense_rows(positions)
    return {
        "positions": positions,
        "axis_of_pair": axis_of_pair,
        "axis_stride": positions.stride(0),
    }


def _launch(queries: torch.Tensor, vectors: int, /, **arguments: object) -> None:
    device = current_device()
    device.kernels[instance_name("rotary", queries.dtype)].launch(
        launch_geometry.ceil_div(vectors, _SUBGROUPS),
        _SUBGROUPS * device.manifest.subgroup_size,
        queries=queries,
        **arguments,
    )


def rotary(
    queries: torch.Tensor,
    keys: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    positions: torch.Tensor | None = None,
    interleaved: bool = False,
    axis_of_pair: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotates the first 2 * P dimensions of queries and keys [T, heads, D].

    `cos` and `sin` are [rows, P], indexed by `positions` (int64 [T]) or, without those, by token.
    Multimodal positions are [axes, T], and `axis_of_pair` (int32 [P]) chooses among them.
    Partners are neighbours if `interleaved` (GPT-J), and P apart otherwise (NeoX).
    """
    tokens, query_heads, head_size = queries.shape
    key_tokens, key_heads, key_size = keys.shape
    rows, pairs = cos.shape
    if (
        (key_tokens, key_size) != (tokens, head_size)
        or 2 * pairs > head_size
        or sin.shape != cos.shape
        or (rows if positions is None else positions.shape[-1]) < tokens
    ):
        raise _shape_error(queries, keys, cos)
    if cos.stride() != sin.stride() or cos.stride(1) != 1:
        cos, sin = cos.contiguous(), sin.contiguous()
    queries, keys = dense_rows(queries), dense_rows(keys)
    queries_out, keys_out = queries.new_empty(queries.shape), keys.new_empty(keys.shape)
    _launch(
        queries,
        tokens * (query_heads + key_heads),
        queries_out=queries_out,
        keys_out=keys_out,
        keys=keys,
        cos=cos,
        sin=sin,
        **position_arguments(positions, axis_of_pair, pairs),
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


def rotary_heads_first(
    queries: torch.Tensor, keys: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Applies NeoX RoPE in Transformers' layout: queries and keys [1, heads, T, D], and tables [1,
    T, 2 * P] with equal halves.

    It launches directly, since the views that rotary() would need cost more host time than a
    launch.
    """
    batch, query_heads, tokens, head_size = queries.shape
    key_heads, width = keys.shape[1], cos.shape[2]
    if not (
        batch == 1
        and keys.shape == (1, key_heads, tokens, head_size)
        and cos.shape == sin.shape == (1, tokens, width)
        and width <= head_size
    ):
        raise _shape_error(queries, keys, cos)
    queries, keys, cos, sin = (
        dense_rows(queries),
        dense_rows(keys),
        cos.contiguous(),
        sin.contiguous(),
    )
    queries_out = queries.new_empty((1, tokens, query_heads, head_size)).transpose(1, 2)
    keys_out = keys.new_empty((1, tokens, key_heads, head_size)).transpose(1, 2)
    _launch(
        queries,
        tokens * (query_heads + key_heads),
        queries_out=queries_out,
        keys_out=keys_out,
        keys=keys,
        cos=cos,
        sin=sin,
        query_token_stride=queries.stride(2),
        query_head_stride=queries.stride(1),
        key_token_stride=keys.stride(2),
        key_head_stride=keys.stride(1),
        table_stride=width,
        axis_stride=0,
        tokens=tokens,
        query_heads=query_heads,
        key_heads=key_heads,
        head_size=head_size,
        pairs=width // 2,
        interleaved=False,
    )
    return queries_out, keys_out
