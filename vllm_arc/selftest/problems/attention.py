"""The self-test problems for paged attention."""

import torch

from vllm_arc.ops import attention, mla, reference
from vllm_arc.ops.kv_cache_formats import KVCacheFormat, slot_bytes
from vllm_arc.ops.qk_norm_rope import transform_queries, write_packed
from vllm_arc.selftest.problems.operands import Pairs, ints, randn, to_device


def paged_attention(
    dtype: torch.dtype, head_size: int, decode: bool, stored_as: str | None = None
) -> Pairs:
    """Attends over a cache whose slots past a sequence's end hold NaN. The decode sequence is long
    enough to be split, and its splits are merged in both ways. `stored_as` names a quantized KV
    cache format."""
    q_lens, kv_lens = ((2, 1), (290, 17)) if decode else ((21, 2), (37, 17))
    content = head_size if head_size == attention.MLA_HEAD_SIZE else 2 * head_size
    cache, table = randn(dtype, 40, 1, 16, content), torch.randperm(40).int().view(2, 20)
    for pages, length in zip(table, kv_lens, strict=True):
        cache[pages[length // 16], :, length % 16 :] = torch.nan
    batch = attention.RaggedBatch(
        ints(*kv_lens), ints(0, q_lens[0], sum(q_lens)), table, 2 * decode, 2
    )
    scoring = attention.Scoring(head_size**-0.5, sinks=torch.randn(3))

    queries = randn(dtype, sum(q_lens), 3, head_size)
    device_cache, inputs, kv_format = to_device(cache), to_device(queries), None
    if stored_as:
        kv_format, halves = (
            KVCacheFormat(stored_as, head_size),
            device_cache.flatten(0, 2)[:, None].chunk(2, -1),
        )
        device_cache = device_cache.new_empty(
            (40, 1, 16, slot_bytes(stored_as, head_size)), dtype=torch.uint8
        )
        write_packed(device_cache, halves[0], halves[1], to_device(torch.arange(640)), kv_format)
        inputs = transform_queries(device_cache, inputs, kv_format)
        cache = reference.as_cached(cache[..., :head_size], cache[..., head_size:], kv_format)
    expected = reference.ragged_paged_attention(queries, cache, batch, scoring)
    operands = inputs, device_cache, to_device(batch), to_device(scoring), None, kv_format
    for merges_itself in (False, True) if decode else (None,):
        out = torch.zeros_like(inputs)
        attention.ragged_paged_attention(out, *operands, merges_itself)
        yield out, expected


def latent_attention(dtype: torch.dtype) -> Pairs:
    """Runs MLA on one sequence in the absorbed form, and on two in the decompressed form."""
    sizes, lengths = mla.MLASizes(2, 512, 128, 64, 128), [(1, 20), (2, 17), (21, 37)]
    cache, table = randn(dtype, 9, 1, 16, sizes.latent), torch.randperm(9).int().view(3, 3)
    for pages, (_, length) in zip(table, lengths, strict=True):
        cache[pages[length // 16], :, length % 16 :] = torch.nan
    batch = attention.RaggedBatch(ints(20, 17, 37), ints(0, 1, 3, 24), table, decodes=1)
    queries, weight = randn(dtype, 24, 2, sizes.key), randn(dtype, 512, sizes.rank) / 32
    scoring, scratch = attention.Scoring(sizes.key**-0.5), sizes.scratch_size(80, sizes.heads)

    out = to_device(torch.zeros(24, 2, sizes.value, dtype=dtype))
    plain, rotated = to_device(queries).split([sizes.nope, sizes.rope], dim=2)
    planned = mla.plan(sizes, to_device(batch), lengths, 16, scratch, first=1)
    weights = mla.MLAWeights(sizes, to_device(weight))
    mla.latent_attention(out, plain, rotated, to_device(cache), weights, planned, scoring)
    yield out, reference.latent_attention(queries, cache, weight, batch, scoring)
