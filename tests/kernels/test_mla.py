"""MLA's two forms, and the plan that divides a batch between them."""

import random
from dataclasses import replace

import pytest
import torch

from tests.support import memory
from tests.support.attention import problem
from vllm_arc.ops import attention, mla, reference

DEEPSEEK = mla.MLASizes(heads=16, rank=512, nope=128, rope=64, value=128)
TINY = mla.MLASizes(heads=3, rank=64, nope=48, rope=32, value=40)


def check(sizes, lengths, first, scratch, dtype=torch.float16, page_size=16, slack=0):
    """`slack` is how far the host's bounds exceed the lengths. Returns the plan."""
    made = problem(lengths, dtype, sizes.latent, 1, 1, page_size, mla=True)
    queries = memory.random(len(made.queries), sizes.heads, sizes.key, dtype=dtype)
    rows = sizes.heads * (sizes.nope + sizes.value)
    weight = memory.random(rows, sizes.rank, dtype=dtype, scale=sizes.rank**-0.5)
    bounds = [(q_len, kv_len + slack) for q_len, kv_len in lengths]
    planned = mla.plan(sizes, made.batch, bounds, page_size, scratch, first)
    out = queries.new_empty((len(queries), sizes.heads, sizes.value))
    parts, scoring = queries.split([sizes.nope, sizes.rope], 2), attention.Scoring(sizes.key**-0.5)
    mla.latent_attention(out, *parts, made.cache, mla.MLAWeights(sizes, weight), planned, scoring)
    expected = reference.latent_attention(queries, made.cache, weight, made.batch, scoring)
    # Attention alone takes five roundings, and either form stores two more 16-bit intermediates.
    memory.assert_matches(out[: len(expected)], expected, roundings=7)
    assert out[len(expected) :].isnan().all(), "padding rows were written"
    return planned


@pytest.mark.parametrize(("head_size", "value_size"), [(192, 128), (80, 40)])
def test_values_narrower_than_keys(head_size, value_size):
    made = problem([(3, 9), (19, 150)], head_size=head_size, group=1)
    cache = made.cache[..., : head_size + value_size]
    out = made.queries.new_empty((*made.queries.shape[:2], value_size))
    attention.ragged_paged_attention(out, made.queries, cache, made.batch, made.scoring)
    expected = reference.ragged_paged_attention(made.queries, cache, made.batch, made.scoring)
    memory.assert_matches(out[: len(expected)], expected, roundings=5)
    assert out[len(expected) :].isnan().all(), "padding rows were written"


def test_deepseeks_sizes_by_matmul(dtype):
    sizes = replace(DEEPSEEK, heads=2)
    planned = check(sizes, [(1, 20), (3, 9), (19, 50)], 1, sizes.scratch_size(80, 2), dtype)
    assert planned.absorbed_tokens == 1 and len(planned.groups) == 1


def test_groups_of_sequences_and_of_heads_by_matmul():
    lengths = [(3, 16), (5, 30), (9, 9), (7, 60), (0, 0)]
    planned = check(TINY, lengths, 0, TINY.scratch_size(48, TINY.heads))
    assert planned.absorbed is None
    assert [(len(group.pages), group.heads) for group in planned.groups] == [(3, 3), (1, 3), (4, 2)]
    with pytest.raises(ValueError, match="do not fit"):
        check(TINY, lengths, 0, TINY.scratch_size(48, 1))


@pytest.mark.parametrize("seed", range(4))
def test_random_batches_by_matmul(seed):
    draw = random.Random(seed)
    sizes = replace(TINY, value=(40, 80, 72, 32)[seed])  # 80 is the keys' size
    q_lens = sorted(draw.choice([1, draw.randint(2, 24)]) for _ in range(3))
    lengths = [(q_len, q_len + draw.randint(0, 40)) for q_len in [*q_lens, 17]]
    first, scratch = draw.randint(q_lens.count(1), 3), sizes.scratch_size(96, draw.randint(1, 3))
    check(
        sizes, lengths, first, scratch, page_size=draw.choice([16, 32]), slack=draw.randint(0, 20)
    )


@pytest.mark.parametrize(
    ("lengths", "first"),
    [
        ([(2048, 2048)], 0),
        ([(1, 9000), (16, 9000), (2000, 8192)], 2),
        ([(32, 32768)], 1),  # a short chunk over a long context
        ([(1, 100), (130, 130)], 2),  # too little to pay for more launches
        ([(2048, 160_000)], 1),  # one head of it exceeds the scratch memory
    ],
    ids=str,
)
def test_the_cheaper_form_is_chosen(lengths, first):
    scratch = mla.scratch_size(DEEPSEEK, torch.float16, 163_840)
    decodes = sum(q_len == 1 for q_len, _ in lengths)
    assert mla.first_decompressed(DEEPSEEK, lengths, decodes, 16, scratch) == first


def test_narrow_values_are_refused_where_no_kernel_takes_them():
    assert mla.scratch_size(replace(DEEPSEEK, value=160), torch.float16, 1024) == 0
    made = problem([(1, 20)], torch.float16)
    out = made.queries.new_empty((*made.queries.shape[:2], 32))
    with pytest.raises(ValueError, match="only in prefill"):
        attention.ragged_paged_attention(
            out, made.queries, made.cache[..., :96], made.batch, made.scoring
        )
