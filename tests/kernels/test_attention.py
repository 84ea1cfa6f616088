import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.support import memory
from tests.support.attention import problem
from tests.support.marks import slow
from tests.support.memory import place
from vllm_arc.ops import attention, reference
from vllm_arc.ops.encoder_attention import batched_attention, encoder_attention
from vllm_arc.ops.qk_norm_rope import RopeTables

MIXED = [(1, 1), (1, 70), (19, 19), (5, 83), (1, 33)]


def test_mixed_batch(dtype):
    problem(MIXED, dtype).check()


@pytest.mark.parametrize("head_size", [32, 72, 80, slow(96), 128, slow(192), 256, slow(512)])
def test_head_sizes(head_size, gpu_sized_groups):
    problem([(1, 150), (11, 40)], head_size=head_size, kv_heads=1, sinks=True).check()


@pytest.mark.parametrize("group", [1, 2, 3, 6, 7, 16, 71])
def test_any_gqa_ratio(group, gpu_sized_groups):
    problem([(1, 140), (4, 21)], kv_heads=1 if group > 7 else 3, group=group).check()


@pytest.mark.parametrize("page_size", [16, 32, 48, 64, 128])
def test_page_sizes(page_size):
    problem([(1, 300), (9, 270)], page_size=page_size).check()


@pytest.mark.parametrize("length", [1, 63, 64, 65])
def test_nan_in_unused_slots_changes_nothing(length, dtype):
    poisoned = problem([(1, length), (length, length)], dtype)
    poisoned.check()
    clean = replace(poisoned, cache=poisoned.cache.nan_to_num(0.0))
    assert torch.equal(poisoned.run()[:-2], clean.run()[:-2])


@pytest.mark.parametrize(
    "options",
    [
        {"window": 1},
        {"window": 24},
        {"soft_cap": 2.0},
        {"sinks": True},
        {"alibi": True},
        {"causal": False},
        {"causal": False, "window": 9, "alibi": True},
        {"window": 40, "soft_cap": 5.0, "sinks": True, "alibi": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_scoring_options(options, gpu_sized_groups):
    problem([(1, 200), (70, 70), (6, 131)], **options).check()


@pytest.mark.parametrize("window", [128, 600])
def test_sinks_with_a_window_in_split_decode(window, gpu_sized_groups):
    lengths = [(1, 127), (1, 128), (1, 129), (1, 2000)]
    problem(lengths, kv_heads=1, group=8, window=window, sinks=True).check()


@pytest.mark.parametrize("group", [1, 4, 7])
@pytest.mark.parametrize(
    "options", [{}, {"window": 150, "sinks": True}, {"causal": False}], ids=str
)
def test_verifying_drafts_in_split_decode(group, options, gpu_sized_groups):
    """At 257 and 258 keys, the last split holds keys that the first queries do not see."""
    lengths = [(5, 257), (4, 258), (1, 300), (3, 3), (0, 0), (9, 40)]
    problem(lengths, kv_heads=1, group=group, decode_tokens=5, **options).check()


@pytest.mark.parametrize("options", [{"gated": True}, {"window": 150, "sinks": True}], ids=str)
def test_the_last_split_merges_the_others(options, gpu_sized_groups):
    """Five tokens of seven heads are several blocks of queries, each with a counter of its own."""
    lengths = [(5, 257), (1, 64), (0, 0), (2, 65)]
    split = problem(lengths, kv_heads=2, group=7, decode_tokens=5, **options)
    split.check(merges_itself=True)
    assert torch.equal(*(split.run(merges_itself=True)[:8] for _ in range(2)))


def test_output_gates(dtype, gpu_sized_groups):
    problem([(2, 300), (1, 9), (19, 30)], dtype, decode_tokens=2, gated=True).check()


@pytest.mark.parametrize("size", [64, 72])
def test_encoder_attention(size):
    lengths, dtype = [37, 4, 16, 23], torch.float16
    q, k, v = memory.random(sum(lengths), 3, 2, size, dtype=dtype).unbind(1)
    angles = torch.rand(sum(lengths), size // 2) * 6.3
    rope = RopeTables(place(angles.cos(), dtype), place(angles.sin(), dtype))
    starts = place([0, *accumulate(lengths)], torch.int32)
    parts = (
        x.transpose(0, 1).split(lengths, 1)
        for x in (*reference.rotary(q, k, rope.cos, rope.sin), v.float())
    )
    expected = torch.cat(
        [scaled_dot_product_attention(*three) for three in zip(*parts, strict=True)], 1
    )
    memory.assert_matches(encoder_attention(q, k, v, rope, starts), expected.transpose(0, 1), 8)


@pytest.mark.parametrize("unpadded", [None, [21, 17, 4]], ids=str)
def test_batched_attention(unpadded):
    q = memory.random(3, 21, 4, 72, dtype=torch.float16)
    k, v = memory.random(2, 3, 21, 2, 72, dtype=torch.float16)
    mask = place(torch.arange(21) < torch.tensor(unpadded or [21] * 3).view(3, 1, 1, 1))
    wide = (x.float().transpose(1, 2) for x in (q, k, v))
    expected = scaled_dot_product_attention(*wide, mask, scale=0.2, enable_gqa=True)
    memory.assert_matches(batched_attention(q, k, v, 0.2, unpadded), expected.transpose(1, 2), 8)


def test_one_long_sequence_among_short_ones(dtype):
    problem([(1, 5), (1, 4300), (1, 17)], dtype, kv_heads=1).check()


def test_padded_sequences_are_skipped(gpu_sized_groups):
    problem([(1, 140), (1, 3), (0, 0), (0, 0)]).check()
    problem([(1, 9), (12, 30), (0, 0)]).check()


def test_decode_grid_does_not_depend_on_lengths(each_device, gpu_sized_groups, monkeypatch):
    grids = []
    kernel = each_device.kernels["decode_bf16_64"]

    def spy(groups, threads, **arguments):
        grids.append((groups, threads, arguments["splits"], arguments["wanted_splits"]))
        kernel.launch(groups, threads, **arguments)

    monkeypatch.setitem(each_device.kernels, "decode_bf16_64", replace(kernel, launch=spy))
    for length in (1, 700):
        problem([(1, length)], capacity=2048).check()
    assert grids[0] == grids[1] and grids[0][2] > 1


@pytest.mark.parametrize("growth", [0.04, 0.3, 4.0])
def test_prefill_with_scores_that_keep_growing(growth):
    """The softmax lets its reference lag the largest score, and fp16 must still hold the weights.

    `growth` is the rise of the score from one key to the next.
    """
    rising = problem([(20, 200)], torch.float16, kv_heads=1, page_size=208)
    (page,) = rising.batch.page_table[0].tolist()
    rising.queries[..., 0] = 8.0
    rising.cache[page, 0, :200, 0] = place(growth * torch.arange(200.0), torch.float16)
    rising.check()


@pytest.mark.parametrize("head_size", [128, 256])
@pytest.mark.parametrize("window", [None, 70])
def test_prefill_over_many_steps(head_size, window):
    """The stages are reused, some teams rest, and the last block of queries is partial."""
    problem([(70, 170)], head_size=head_size, kv_heads=1, group=4, window=window).check()


def test_bf16_values_beyond_the_range_of_fp16(gpu_sized_groups):
    huge = problem([(1, 200), (7, 30)], value_scale=1e5)
    huge.queries.mul_(2.0**17)
    huge.scoring = replace(huge.scoring, scale=huge.scoring.scale / 2.0**17)
    huge.check()


def test_padded_pages_and_token_major_layout():
    plain = problem(MIXED)
    pages, kv_heads, page_size, content = plain.cache.shape
    storage = plain.cache.new_empty(pages, page_size + 16, kv_heads, content)
    plain.cache = storage[:, :page_size].transpose(1, 2).copy_(plain.cache)
    plain.check()


def test_pages_beyond_four_gibibytes():
    near = problem([(1, 20), (5, 30)])
    # The memory is only reserved: nothing touches the pages in between.
    first = 2**31 // near.cache[0].numel() + 7
    cache = near.cache.new_empty(first + len(near.cache), *near.cache.shape[1:])
    cache[first:] = near.cache
    table = near.batch.page_table + first
    replace(near, cache=cache, batch=replace(near.batch, page_table=table)).check()

    keys, values = memory.random(2, 1, 2, 64, dtype=cache.dtype)
    attention.write_cache(cache, keys, values, place([first * 16 + 3]))
    assert torch.equal(cache[first, :, 3], torch.cat([keys[0], values[0]], dim=-1))


@pytest.mark.parametrize("seed", range(12))
def test_random_batches(seed, dtype, gpu_sized_groups):
    draw = random.Random(seed)
    q_lens = [1] * draw.randrange(3) + [draw.randint(1, 45) for _ in range(draw.randint(1, 4))]
    problem(
        [(q, q + draw.choice([0, draw.randrange(220)])) for q in q_lens],
        dtype,
        head_size=draw.choice([40, 64]),
        kv_heads=draw.randint(1, 2),
        group=draw.randint(1, 5),
        page_size=draw.choice([16, 32, 128]),
        window=draw.choice([None, draw.randint(1, 150)]),
        causal=draw.random() < 0.8,
        sinks=draw.random() < 0.3,
    ).check()


@pytest.mark.parametrize(("head_size", "page_size"), [(64, 16), (80, 48), (512, 128)])
def test_write_cache(head_size, page_size, dtype):
    cache = memory.random(5, 3, page_size, 2 * head_size, dtype=dtype)
    projection = memory.random(12, 7, head_size, dtype=dtype)
    keys, values = projection[:, 1:4], projection[:, 4:]
    slots = torch.randperm(5 * page_size)[:10]
    slots[[2, 9]] = -1
    expected = cache.clone()
    reference.write_cache(expected, keys, values, slots)
    attention.write_cache(cache, keys, values, place(slots))
    assert torch.equal(cache, expected)


def test_bad_arguments_are_named():
    good = problem(MIXED)
    with pytest.raises(ValueError, match="cannot share 2 KV heads"):
        replace(good, queries=good.queries[:, :3]).run()
    with pytest.raises(ValueError, match="Head size 20"):
        replace(good, queries=good.queries[..., :20]).run()
    with pytest.raises(ValueError, match="a multiple of 16"):
        replace(good, cache=good.cache[:, :, :8]).run()
    with pytest.raises(ValueError, match="one batch"):
        replace(good, batch=replace(good.batch, decodes=9)).run()
    with pytest.raises(TypeError, match=r"'kv_lens' must be torch\.int32"):
        replace(good, batch=replace(good.batch, kv_lens=good.batch.kv_lens.long())).run()
    with pytest.raises(ValueError, match="window must be positive"):
        attention.Scoring(1.0, window=0)


@pytest.mark.parametrize(("size", "heads"), [(576, 16), (80, 3)])
def test_mla(size, heads):
    lengths = [(1, 300), (1, 17), (5, 21)]
    problem(lengths, torch.float16, size, kv_heads=1, group=heads, mla=True).check()
