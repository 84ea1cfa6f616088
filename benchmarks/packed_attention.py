"""Benchmark cases for decode over quantized KV caches, with our own bf16 cache as a peer.

The heads are those of Llama-3.1-8B.
"""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.attention import HEAD_SIZE, HEADS, KV_HEADS, PAGE, Shape
from benchmarks.cases import Case, randn
from benchmarks.timing import Call, copies_for, full_size
from benchmarks.turboquant import vllm_decode
from vllm_arc.device import current_device
from vllm_arc.ops.attention import RaggedBatch, Scoring, ragged_paged_attention, write_cache
from vllm_arc.ops.kv_cache_formats import KVCacheFormat, slot_bytes
from vllm_arc.ops.qk_norm_rope import transform_queries, write_packed

# How far the result may be from that of the bf16 cache, on random data.
ERRORS = {"fp8": 0.06, "int8_per_token_head": 0.02, "turboquant_4bit_nc": 0.2}
_LLAMA = HEADS, KV_HEADS, HEAD_SIZE


def decode_calls(
    name: str | None, sequences: int, keys: int, theirs: bool = False, shape: Shape = _LLAMA
) -> list[Call]:
    """Returns decode calls over a cache in the format `name`, or in bf16 if that is None.

    With `theirs`, the calls are to vLLM's TurboQuant kernels.
    """
    torch.manual_seed(0)
    heads, kv_heads, head_size = shape
    tokens, device = sequences * keys, current_device().torch_device
    queries, (k, v) = randn(sequences, heads, head_size), randn(2, tokens, kv_heads, head_size)
    slots = torch.arange(tokens, device=device)
    starts = torch.arange(sequences + 1).int().to(device)
    table = torch.randperm(tokens // PAGE).int().view(sequences, -1).to(device)
    batch = RaggedBatch(starts.new_full((sequences,), keys), starts, table, sequences)
    kv_format = KVCacheFormat(name, head_size) if name else None
    size = slot_bytes(name, head_size) if name else 4 * head_size
    copies = range(copies_for(tokens * kv_heads * size))
    if name and theirs:
        return [vllm_decode(name, queries, k, v, slots, table, batch.kv_lens) for _ in copies]

    cache = k.new_empty((tokens // PAGE, kv_heads, PAGE, size), dtype=torch.uint8)
    if kv_format:
        write_packed(cache, k, v, slots, kv_format)
        queries = transform_queries(cache, queries, kv_format)  # untimed: a model fuses it
    else:
        write_cache(cache := cache.view(k.dtype), k, v, slots)
    out, scoring = torch.empty_like(queries), Scoring(head_size**-0.5)

    def call(copy: torch.Tensor) -> torch.Tensor:
        ragged_paged_attention(out, queries, copy, batch, scoring, None, kv_format)
        return out

    return [partial(call, cache.clone()) for _ in copies]


def packed_case(name: str, sequences: int, keys: int, shape: Shape = _LLAMA) -> Case:
    calls = partial(decode_calls, sequences=sequences, keys=keys, shape=shape)
    peers = {"our bf16 cache": partial(calls, None)}
    if current_device().is_gpu and name.startswith("turboquant"):
        peers["vLLM Triton"] = partial(calls, name, theirs=True)
    return Case(
        f"{name} cache {sequences}x{keys}{'' if shape == _LLAMA else f', heads of {shape[2]}'}",
        "GB/s",
        sequences * keys * shape[1] * slot_bytes(name, shape[2]),
        partial(calls, name),
        peers,
        ERRORS[name],
    )


def cases() -> Iterator[Case]:
    k = 1024 if full_size() else 64
    for name in ERRORS:
        for sequences, keys in ((1, 32 * k), (32, 4 * k)):
            yield packed_case(name, sequences, keys)
