"""The runner's kernels for drafts, which vLLM has no twin of, against their definitions."""

import random
from itertools import accumulate

import pytest
import torch

from tests.support.memory import place
from vllm_arc.ops.row_launch import launch_groups, launch_per_request

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")

ROWS, SLOTS = 21, 30  # more rows than a sub-group has lanes


def ints(values):
    return place(values, torch.int32)


def longs(values):
    return place(values, torch.int64)


def unset(*shape, dtype=torch.int32):
    return place(torch.full(shape, -7), dtype)


def test_accept_drafts():
    draw = random.Random(0)
    lengths = [draw.randint(1, 4) for _ in range(ROWS)]
    starts = [0, *accumulate(lengths)]
    draws, inputs = (draw.choices([5, 6], [4, 1], k=starts[-1]) for _ in range(2))
    tokens, counts = unset(ROWS, 4, dtype=torch.int64), unset(ROWS)
    given = {"draws": longs(draws), "inputs": ints(inputs), "cu_logits": ints(starts)}
    row_nans, nans = draw.choices([0, 1, 9], k=starts[-1]), unset(ROWS)
    given |= {"row_nans": ints(row_nans), "nans": nans}
    launch_per_request("accept_drafts", ROWS, tokens=tokens, counts=counts, most=4, **given)
    for row, (first, length) in enumerate(zip(starts, lengths, strict=False)):
        rejected = (i for i in range(1, length) if draws[first + i - 1] != inputs[first + i])
        kept = draws[first : first + next(rejected, length)]
        assert counts[row] == len(kept) and tokens[row].tolist() == [*kept, -1, -1, -1][:4]
        assert nans[row] == max(row_nans[first : first + length])


def test_look_up_ngrams():
    draw = random.Random(0)
    history = [draw.choices(range(6), k=700) for _ in range(SLOTS)]
    lengths = [draw.choice([draw.randint(1, 12), draw.randint(13, 700)]) for _ in range(SLOTS)]
    requests, drafts = draw.sample(range(SLOTS), ROWS), unset(ROWS, 3, dtype=torch.int64)
    given = {"history": ints(history), "history_lens": ints(lengths), "history_stride": 700}
    given |= {"idx_mapping": longs(requests), "last_sampled": longs(range(100, 100 + SLOTS))}
    launch_groups("look_up_ngrams", ROWS, drafts=drafts, shortest=2, longest=4, count=3, **given)
    for row, request in enumerate(requests):
        known = history[request][: lengths[request]]
        matches = [
            (n, end)
            for n in (2, 3, 4)
            for end in range(n, len(known))
            if known[end - n : end] == known[-n:]
        ]
        following = known[max(matches)[1] :] if matches else []
        assert drafts[row].tolist() == [*following, *[100 + request] * 3][:3]


def test_shift_inputs():
    # A verified step with two rejected drafts, the middle of a long prompt, and a plain decode.
    # The last row is padding.
    starts, tokens, positions = [0, 4, 604, 605, 605], list(range(1000, 1605)), longs(range(605))
    out = {"shifted": unset(605), "shifted_positions": unset(605, dtype=torch.int64)}
    out |= {"last_indices": unset(4, dtype=torch.int64), "draft_step": longs([9])}
    given = {
        "idx_mapping": longs([2, 0, 1, -1]),
        "cu_q_lens": ints(starts),
        "input_ids": ints(tokens),
    }
    given |= {"positions": positions, "sampled": ints([2, 0, 1, 0]), "rejected": ints([2, 0, 0, 0])}
    given |= {"last_sampled": longs([10, 11, 12]), "upcoming": ints([20, 21, 22])}
    launch_groups("shift_inputs", 4, **out, **given)
    assert out["shifted"].tolist() == [1001, 12, 12, 12, *tokens[5:604], 20, 11]
    assert torch.equal(out["shifted_positions"], positions)
    assert out["last_indices"].tolist() == [1, 603, 604, 604] and out["draft_step"] == 0


@pytest.mark.parametrize("advance", [0, 1])
def test_feed_draft(advance):
    newest, known, rejected = (
        torch.randint(999, (ROWS, 2)),
        torch.arange(ROWS) + 10,
        torch.arange(ROWS) % 3,
    )
    known[0] = 0  # padding
    out = {"input_ids": unset(ROWS), "positions": unset(ROWS, dtype=torch.int64)}
    out |= {"seq_lens": unset(ROWS), "cu_q_lens": unset(ROWS + 1), "noise_positions": longs(known)}
    drafts = unset(ROWS, 3, dtype=torch.int64)
    given = {
        "newest": longs(newest),
        "newest_stride": 2,
        "known_lens": ints(known),
        "drafts_stride": 3,
        "advance": advance,
    }
    first = {"rejected": ints(rejected), "longest": 25}
    later = {"drafts": drafts, "draft_step": longs([1]), "limit": ints([20]), "longest": 0}
    for step, lengths in (
        (first, (known - rejected + advance).clamp(1, 25)),
        (later, (known + advance).clamp(1, 20)),
    ):
        launch_per_request("feed_draft", ROWS, **out, **given, **step)
        assert out["input_ids"].tolist() == newest[:, 0].tolist()
        assert out["seq_lens"].tolist() == (out["positions"] + 1).tolist() == lengths.tolist()
        assert out["cu_q_lens"].tolist() == list(range(ROWS + 1))
    assert out["noise_positions"].tolist() == (known + 2).tolist()
    assert drafts.tolist() == [[-7, token, -7] for token in newest[:, 0].tolist()]


def test_locate_states():
    """In pages of 16 tokens: a new request, one that kept all its drafts, two that did not, and one
    whose last step was the short end of its prompt."""
    last_steps = ints([[30, 34], [0, 0], [14, 18], [30, 34], [15, 18]])
    out = {"sources": unset(5), "journals": unset(5, 2), "last_steps": last_steps}
    given = {"cu_q_lens": ints([0, 20, 24, 28, 29, 33]), "seq_lens": ints([20, 38, 19, 34, 22])}
    given |= {"prefill_lens": ints([9, 20, 15, 9, 18]), "page_tokens": 16}
    launch_per_request("locate_states", longs([1, 0, 2, 3, 4]), **out, **given)
    assert out["sources"].tolist() == [0, 2 + 1, 1 + 1, 2 + 1, 1]
    assert out["journals"].tolist() == [[0, 0], [3, 1], [0, 1], [2, 0], [0, 1]]
    assert last_steps.tolist() == [[34, 38], [0, 20], [15, 19], [33, 34], [18, 22]]
