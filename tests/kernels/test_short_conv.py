"""The gated short convolution against its reference. Unused pages are NaN."""

import random
from itertools import accumulate

import pytest
import torch

from tests.support import memory
from tests.support.memory import assert_matches, place
from vllm_arc.ops import reference
from vllm_arc.ops.short_conv import short_conv
from vllm_arc.ops.state_pages import StateBatch
from vllm_arc.selftest.problems.operands import copied

PAGE_TOKENS, COLUMNS = 32, 4


def problem(q_lens, earlier, taps, channels, dtype, page_tokens=0):
    """Pages are padded, as they are beside attention's. Two tokens belong to no sequence."""
    rows = len(q_lens)
    table = 1 + torch.randperm(rows * COLUMNS).view(rows, COLUMNS)
    pages = torch.full((1 + rows * COLUMNS, taps + 1, channels), torch.nan)
    for row, tokens in enumerate(earlier):
        if tokens:
            pages[table[row, (tokens - 1) // page_tokens if page_tokens else 0]].normal_()
    kv_lens = [new and new + old for new, old in zip(q_lens, earlier, strict=True)]
    lists = kv_lens, [0, *accumulate(q_lens)], table
    batch = StateBatch(*(place(values, torch.int32) for values in lists), page_tokens)
    shapes = (sum(q_lens) + 2, 3 * channels), (taps, channels), (channels,)
    return *(memory.random(*shape, dtype=dtype) for shape in shapes), place(pages, dtype), batch


@pytest.mark.parametrize("seed", range(4))
def test_against_the_reference(seed, dtype):
    chance = random.Random(seed)
    taps, channels = (3, 7, 2, 17)[seed], chance.choice([8, 72, 520])
    q_lens = chance.sample([0, 1, 1, 2, 5, 15, 16, 17, 40], 7)
    earlier = [chance.choice([0, 1, 3, PAGE_TOKENS, 70]) for _ in q_lens]
    *inputs, pages, batch = problem(q_lens, earlier, taps, channels, dtype, seed % 2 * PAGE_TOKENS)
    host = torch.device("cpu")
    wanted_pages = copied(pages, host)
    wanted = reference.short_conv(
        *(t.cpu() for t in inputs), wanted_pages[:, : taps - 1], copied(batch, host)
    )
    out = pages.new_empty((len(inputs[0]), channels))
    short_conv(out, *inputs, pages[:, : taps - 1], batch)
    assert_matches(out[:-2].cpu(), wanted)
    assert out[-2:].isnan().all()
    torch.testing.assert_close(pages.cpu(), wanted_pages, rtol=0, atol=0, equal_nan=True)


def test_page_0_is_never_written():
    *inputs, pages, batch = problem([3], [0], 3, 8, torch.float16)
    batch.page_table.zero_()
    short_conv(pages.new_empty((5, 8)), *inputs, pages[:, :2], batch)
    assert pages.isnan().all()


def test_bad_arguments_are_named():
    *inputs, pages, batch = problem([3], [0], 3, 8, torch.float16)
    with pytest.raises(ValueError, match="not those of one short convolution"):
        short_conv(pages.new_empty((5, 8)), *inputs, pages[:, :3], batch)
