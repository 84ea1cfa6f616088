"""Batches and pages for the tests of the recurrent kernels. Unused pages are NaN."""

import math
from dataclasses import replace
from itertools import accumulate

import torch

from tests.support.memory import place
from vllm_arc.ops.state_pages import StateBatch, draft_pages


def paged_batch(lengths, channels, shape, dtype, state_dtype, page_tokens, short_tokens):
    """Returns the conv states, the states of that `shape` and the batch, for (q_len, kv_len) pairs.

    Every short sequence of several tokens keeps a journal.
    """
    rows = 3 + short_tokens
    columns = (
        1
        + draft_pages(short_tokens - 1, *shape[1:], state_dtype)
        + (max(kv_len for _, kv_len in lengths) // page_tokens if page_tokens else 0)
    )
    table = (torch.randperm(len(lengths) * columns) + 1).view(-1, columns).int()
    # As in vLLM, a page holds a conv state with spare rows, then the states, then padding.
    conv_bytes = 2 * rows * channels
    state_bytes = math.prod(shape) * state_dtype.itemsize
    pages = place(torch.full((table.numel() + 1, conv_bytes + state_bytes + 48), 255), torch.uint8)
    conv_states = pages[:, :conv_bytes].view(dtype).unflatten(1, (rows, channels))
    states = pages[:, conv_bytes:-48].view(state_dtype).unflatten(1, shape)
    for row, (q_len, kv_len) in zip(table, lengths, strict=True):
        if kv_len > q_len:
            page = row[(kv_len - q_len - 1) // page_tokens if page_tokens else 0]
            conv_states[page, :3], states[page] = (
                torch.randn(3, channels),
                torch.randn(states.shape[1:]) / 16,
            )
    starts = [0, *accumulate(q_len for q_len, _ in lengths)]
    kv_lens = place([kv_len for _, kv_len in lengths], torch.int32)
    batch = StateBatch(kv_lens, place(starts, torch.int32), place(table), page_tokens, short_tokens)
    if short_tokens > 1:
        sources = [max(kv - q - 1, 0) // (page_tokens or kv or 1) for q, kv in lengths]
        journals = place([[0, 1 < q <= short_tokens] for q, _ in lengths], torch.int32)
        batch = replace(batch, sources=place(sources, torch.int32), journals=journals)
    return conv_states, states, batch


def _journal_pages(batch):
    pages = set()
    for row, (_, keeps) in enumerate(() if batch.journals is None else batch.journals.tolist()):
        own = (int(batch.kv_lens[row]) - 1) // (batch.page_tokens or 1 << 30)
        pages |= {*batch.page_table[row, own + 2 :].tolist()} if keeps else set()
    return pages


def assert_same_pages(problem, conv_states, states, chunked):
    """Compares a problem's pages with those that the reference left."""
    torch.testing.assert_close(problem.conv_states, conv_states, rtol=0, atol=0, equal_nan=True)
    precision = max(
        torch.finfo(states.dtype).eps, torch.finfo(conv_states.dtype).eps * chunked, 1e-5
    )
    journals = _journal_pages(problem.batch)
    for page, pair in enumerate(zip(problem.states.cpu(), states.cpu(), strict=True)):
        ours, theirs = (x.flatten(1) for x in pair)
        if page in journals:
            ours, theirs = ours.view(torch.float32), theirs.view(torch.float32)
        assert torch.equal(ours.isnan(), theirs.isnan())
        ours, theirs = ours.float().nan_to_num(), theirs.float().nan_to_num()
        assert ((ours - theirs).norm(dim=-1) <= 2 * precision * theirs.norm(dim=-1)).all()
