"""Benchmark cases for decode over quantized KV caches, with our own bf16 cache as a peer.

The heads are those of Llama-3.1-8B.
"""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.attention import HEAD_SIZE, HEADS, KV_HEADS, PAGE, SCALE
from benchmarks.cases import Case, randn
from benchmarks.timing import Call, copies_for, full_size
from benchmarks.turboquant import vllm_decode
from vllm_arc.device import current_device
from vllm_arc.ops.attention import RaggedBatch, Scoring, ragged_paged_attention, write_cache
from vllm_arc.ops.kv_cache_formats import KVCacheFormat, slot_bytes
from vllm_arc.ops.qk_norm_rope import transform_queries, write_packed

# How far the result may be from that of the bf16 cache, on random data.
ERRORS = {"fp8": 0.06, "int8_per_token_head": 0.02, "turboquant_4bit_nc": 0.2}


def decode_calls(name: str | None, sequences: int, keys: int, theirs: bool = False) -> list[Call]:
    """Returns decode calls over a cache in the format `name`, or in bf16 if that is None.

    With `theirs`, the calls are to vLLM's TurboQuant kernels.
    """
    torch.manual_seed(0)
    tokens, device = sequences * keys, current_device().torch_device
    queries, (k, v) = randn(sequences, HEADS, HEAD_SIZE), randn(2, tokens, KV_HEADS, HEAD_SIZE)
    slots = torch.arange(tokens, device=device)
    starts = torch.arange(sequences + 1).int().to(device)
    table = torch.randperm(tokens // PAGE).int().view(sequences, -1).to(device)
    batch = RaggedBatch(starts.new_full((sequences,), keys), starts, table, sequences)
    kv_format = KVCacheFormat(name, HEAD_SIZE) if name else None
    size = slot_bytes(name, HEAD_SIZE) if name else 4 * HEAD_SIZE
    copies = range(copies_for(tokens * KV_HEADS * size))
    if name and theirs:
        return [vllm_decode(name, queries, k, v, slots, table, batch.kv_lens) for _ in copies]

    cache = k.new_empty((tokens // PAGE, KV_HEADS, PAGE, size), dtype=torch.uint8)
    if kv_format:
        write_packed(cache, k, v, slots, kv_format)
        queries = transform_queries(cache, queries, kv_format)  # untimed: a model fuses it
    else:
        write_cache(cache := cache.view(k.dtype), k, v, slots)
    out, scoring = torch.empty_like(queries), Scoring(SCALE)

    def call(copy: torch.Tensor) -> torch.Tensor:
        ragged_paged_attention(out, queries, copy, batch, scoring, None, kv_format)
        return out

    return [partial(call, cache.clone()) for _ in copies]


def cases() -> Iterator[Case]:
    on_gpu = current_device().is_gpu
    k = 1024 if full_size() else 64
    for name, error in ERRORS.items():
        for sequences, keys in ((1, 32 * k), (32, 4 * k)):
            peers = {"our bf16 cache": partial(decode_calls, None, sequences, keys)}
            if on_gpu and name.startswith("turboquant"):
                peers["vLLM Triton"] = partial(decode_calls, name, sequences, keys, theirs=True)
            size = sequences * keys * KV_HEADS * slot_bytes(name, HEAD_SIZE)
            yield Case(
                f"{name} cache {sequences}x{keys}",
                "GB/s",
                size,
                partial(decode_calls, name, sequences, keys),
                peers,
                error,
            )
