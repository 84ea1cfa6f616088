"""MLA prefill with DeepSeek-V2-Lite's heads, from the queries to each head's values."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.cases import DTYPE, Case, randn
from benchmarks.timing import Call, full_size
from vllm_arc.device import current_device
from vllm_arc.ops import mla
from vllm_arc.ops.attention import RaggedBatch, Scoring

SIZES, PAGE = mla.MLASizes(heads=16, rank=512, nope=128, rope=64, value=128), 16


def mla_calls(q_len: int, kv_len: int, decompress: bool) -> list[Call]:
    """Prepares one sequence on shuffled pages, in either form."""
    torch.manual_seed(0)
    ints = partial(torch.tensor, dtype=torch.int32, device=current_device().torch_device)
    pages = -(-kv_len // PAGE)
    batch = RaggedBatch(ints([kv_len]), ints([0, q_len]), ints([torch.randperm(pages).tolist()]), 0)
    scratch = mla.scratch_size(SIZES, DTYPE, pages * PAGE)
    planned = mla.plan(SIZES, batch, [(q_len, kv_len)], PAGE, scratch, first=int(not decompress))
    rows = SIZES.heads * (SIZES.nope + SIZES.value)
    weights = mla.MLAWeights(SIZES, randn(rows, SIZES.rank, scale=SIZES.rank**-0.5))
    plain, rotated = randn(q_len, SIZES.heads, SIZES.key).split([SIZES.nope, SIZES.rope], dim=2)
    cache, scoring = randn(pages, 1, PAGE, SIZES.latent), Scoring(SIZES.key**-0.5)
    out = plain.new_empty((q_len, SIZES.heads, SIZES.value))

    def call() -> torch.Tensor:
        mla.latent_attention(out, plain, rotated, cache, weights, planned, scoring)
        return out

    return [call]


def mla_case(q_len: int, kv_len: int, decompress: bool = True) -> Case:
    """Returns a case whose work is that of attention over decompressed keys and values."""
    visible = q_len * (kv_len - q_len) + q_len * (q_len + 1) // 2
    return Case(
        f"MLA {q_len} at {kv_len}{'' if decompress else ', absorbed'}",
        "TFLOP/s",
        2 * visible * SIZES.heads * (SIZES.key + SIZES.value),
        partial(mla_calls, q_len, kv_len, decompress),
        {},
    )


def cases() -> Iterator[Case]:
    k = 1024 if full_size() else 32
    for decompress in (True, False):
        yield mla_case(2 * k, 8 * k, decompress)
