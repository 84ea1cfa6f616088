"""Bidirectional spans, against a mask that is written out as Gemma defines it."""

import random
from itertools import pairwise

import pytest
import torch

from tests.support.attention import problem
from tests.support.memory import assert_matches
from vllm_arc.ops.kv_cache_formats import KVCacheFormat
from vllm_arc.ops.span_attention import Span, Spans


def masked_attention(case, sequence, spans):
    """Returns [q_len, heads, D]. The mask is (causal or in one span) and within the window."""
    batch, heads = case.batch, case.queries.shape[1]
    (first, end), kv_len = batch.cu_q_lens[sequence:][:2].tolist(), int(batch.kv_lens[sequence])
    pages = case.cache[batch.page_table[sequence].long()].transpose(0, 1).flatten(1, 2)
    pages = pages[:, :kv_len].cpu().float().nan_to_num().repeat_interleave(heads // len(pages), 0)
    (k, v), q = pages.chunk(2, -1), case.queries[first:end].cpu().float().transpose(0, 1)
    key = torch.arange(kv_len)
    position = key[kv_len - len(q[0]) :, None]
    visible = key <= position
    for start, stop in spans:
        visible |= (start <= position) & (position < stop) & (start <= key) & (key < stop)
    visible &= position - key < (case.scoring.window or kv_len)
    scores = (q @ k.mT * case.scoring.scale).masked_fill(~visible, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(0, 1)


def check(case, ranges):
    """`ranges` has each sequence's spans as (start, stop) positions."""
    starts, spans = case.batch.cu_q_lens.tolist(), []
    for sequence, kv_len in enumerate(case.batch.kv_lens.tolist()):
        for start, stop in ranges[sequence]:
            to_row = starts[sequence + 1] - kv_len
            first_row = max(start + to_row, starts[sequence])
            spans.append(Span(sequence, first_row, stop + to_row - first_row, stop))
    out, cache = case.run(), case.packed if case.kv_format else case.cache
    Spans(case.batch, spans).attend(
        out, case.queries, cache, case.scoring, case.gates, case.kv_format
    )
    expected = torch.cat([masked_attention(case, *each) for each in enumerate(ranges)])
    expected = expected.to(out.device)
    if case.gates is not None:
        expected *= case.gates[: len(expected)].float().sigmoid()
    assert_matches(out[: len(expected)], expected, roundings=5)
    assert out[len(expected) :].isnan().all(), "padding rows were written"


# Two spans touch, one starts in the cache, and one ends its sequence.
LENGTHS = [(1, 40), (45, 45), (30, 90)]
RANGES = [[], [(3, 9), (9, 38)], [(50, 66), (70, 90)]]


@pytest.mark.parametrize("window", [None, 8, 29], ids=str)
def test_spans_shorter_and_longer_than_the_window(window):
    check(problem(LENGTHS, kv_heads=1, window=window, gated=window == 29), RANGES)


def test_spans_over_a_quantized_cache():
    case = problem(LENGTHS, torch.float16, kv_heads=1, window=20)
    check(case.pack(KVCacheFormat("fp8", 64)), RANGES)


@pytest.mark.parametrize("seed", range(3))
def test_random_spans(seed, dtype, gpu_sized_groups):
    draw = random.Random(seed)
    lengths = [(q, q + draw.randrange(70)) for q in draw.choices(range(6, 50), k=2)]
    edges = [sorted(draw.sample(range(kv - q, kv + 1), 4)) for q, kv in lengths]
    window = draw.choice([None, draw.randint(2, 30)])
    case = problem(lengths, dtype, group=draw.randint(1, 3), window=window)
    check(case, [list(pairwise(own))[::2] for own in edges])


def test_alibi_is_refused_where_its_distances_would_be_wrong():
    with pytest.raises(ValueError, match="must fit the sliding window"):
        check(problem(LENGTHS, kv_heads=1, window=8, alibi=True), RANGES)
