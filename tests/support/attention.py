"""Random attention problems, in a cache whose every unused slot is NaN."""

from dataclasses import dataclass
from itertools import accumulate, takewhile

import torch

from tests.support.memory import assert_matches, place, random
from tests.support.packed import unpack
from vllm_arc.ops import attention, reference
from vllm_arc.ops.kv_cache_formats import KVCacheFormat, slot_bytes
from vllm_arc.ops.qk_norm_rope import transform_queries, write_packed


@dataclass
class Problem:
    queries: torch.Tensor
    cache: torch.Tensor
    batch: attention.RaggedBatch
    scoring: attention.Scoring
    gates: torch.Tensor | None = None
    kv_format: KVCacheFormat | None = None
    packed: torch.Tensor | None = None  # `cache` is then what it stands for

    def pack(self, kv_format):
        """Unused slots keep bytes of 255, which are NaN as codes and as scales."""
        pages, kv_heads, page_size, _ = self.cache.shape
        shape = (pages, kv_heads, page_size, slot_bytes(kv_format.name, kv_format.head_size))
        rows = self.cache.transpose(1, 2).flatten(0, 1)
        slots = place(torch.arange(len(rows))).where(~rows[:, 0, 0].isnan(), -1)
        self.kv_format, self.packed = kv_format, place(torch.full(shape, 255), torch.uint8)
        write_packed(self.packed, *rows.chunk(2, -1), slots, kv_format)
        self.cache = unpack(self.packed, kv_format)
        if not kv_format.name.startswith("fp8"):  # the tile's operands are 16-bit
            self.cache = self.cache.to(self.queries.dtype)
        self.queries = transform_queries(self.packed, self.queries, kv_format)
        return self

    def run(self, **options):
        cache = self.packed if self.kv_format else self.cache
        out = torch.empty_like(self.queries, memory_format=torch.contiguous_format)
        attention.ragged_paged_attention(
            out,
            self.queries,
            cache,
            self.batch,
            self.scoring,
            self.gates,
            self.kv_format,
            **options,
        )
        return out

    def check(self, **options):
        out = self.run(**options)
        expected = reference.ragged_paged_attention(
            self.queries, self.cache, self.batch, self.scoring
        )
        if self.gates is not None:
            expected *= self.gates[: len(expected)].float().sigmoid()
        # On XMX the softmax weights are rounded to 16 bits before the second GEMM.
        assert_matches(out[: len(expected)], expected, roundings=5)
        assert out[len(expected) :].isnan().all(), "padding rows were written"


def problem(
    lengths,
    dtype=torch.bfloat16,
    head_size=64,
    kv_heads=2,
    group=2,
    page_size=16,
    sinks=False,
    alibi=False,
    capacity=0,
    value_scale=1.0,
    mla=False,
    decode_tokens=1,
    gated=False,
    **scoring,
):
    """`lengths` holds (q_len, kv_len) pairs. Page 0 is the null page."""
    heads, content = kv_heads * group, head_size if mla else 2 * head_size
    counts = [-(-kv_len // page_size) for _, kv_len in lengths]
    free = (torch.randperm(sum(counts) + 2) + 1).tolist()
    cache = torch.full((len(free) + 1, kv_heads, page_size, content), torch.nan)
    table = torch.zeros(len(lengths), max(*counts, capacity // page_size, 1), dtype=torch.int32)
    for s, (q_len, kv_len) in enumerate(lengths):
        first_seen = kv_len - q_len - scoring["window"] + 1 if scoring.get("window") else 0
        for index in range(max(first_seen, 0) // page_size, counts[s]):
            table[s, index] = page = free.pop()
            live = min(kv_len - index * page_size, page_size)
            cache[page, :, :live] = torch.randn(kv_heads, live, content)
    cache[..., head_size:] *= value_scale
    starts = [0, *accumulate(q_len for q_len, _ in lengths)]
    batch = attention.RaggedBatch(
        kv_lens=place([kv_len for _, kv_len in lengths], torch.int32),
        cu_q_lens=place(starts, torch.int32),
        page_table=place(table),
        decodes=len(list(takewhile(lambda pair: pair[0] <= decode_tokens, lengths))),
        decode_tokens=decode_tokens,
    )
    # Queries are a slice of a wider projection, and two rows are padding.
    projection = random(starts[-1] + 2, heads + 2, head_size, dtype=dtype, scale=2.0)
    return Problem(
        projection[:, 1:-1],
        place(cache, dtype),
        batch,
        attention.Scoring(
            head_size**-0.5,
            sinks=random(heads, dtype=torch.float32, scale=3.0) if sinks else None,
            alibi_slopes=place(torch.rand(heads) / 4) if alibi else None,
            **scoring,
        ),
        random(len(projection), heads, 2 * head_size, dtype=dtype)[..., head_size:]
        if gated
        else None,
    )
