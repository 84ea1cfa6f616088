"""DFlash2's layers and its choice of drafts. tests/runner has the drafters' inputs."""

import pytest
import torch

from tests.support.memory import assert_matches, place, random
from vllm_arc.ops import dflash, reference
from vllm_arc.ops.row_launch import launch_groups

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")


@pytest.mark.parametrize(
    ("rows", "block", "channels", "taps", "groups"),
    [(16, 8, 272, 2, 17), (11, 5, 30, 7, 10), (3, 1, 8, 2, 1)],
)
def test_block_convolution(rows, block, channels, taps, groups, dtype):
    x, weights = random(rows, channels, dtype=dtype), random(taps, channels, dtype=dtype)
    operands = x, weights, random(rows, 2, taps, groups, dtype=dtype)[:, 1], block
    assert_matches(dflash.block_convolution(*operands), reference.block_convolution(*operands))
    with pytest.raises(ValueError, match="do not fit"):
        dflash.block_convolution(x[1:], *operands[1:])


@pytest.mark.parametrize(("drafts", "width", "rank"), [(3, 4, 72), (1, 19, 5)])
def test_score_edges(drafts, width, rank, dtype):
    codes = random(40, rank, dtype=dtype), random(40, rank, dtype=dtype)
    candidates = place(torch.randint(40, (2, drafts, width)))
    logits = random(2, drafts, width, dtype=torch.float32)
    anchors = place([7, 0, 0, 99, 0, 0], torch.int32)[::3]  # the second is past the vocabulary
    operands = *codes, candidates, logits, random(2, drafts, rank, dtype=dtype), anchors
    actual, expected = dflash.score_edges(*operands), reference.score_edges(*operands)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("width", [3, 37])
def test_walk_candidates(width):
    """A greedy row, two that sample with the target model's noise, and a spare one."""
    owners, temperatures, seeds = [2, 0, 1, -1], [0.6, 1.7, 0.0], torch.tensor([5, -9, 7])
    scores, positions = torch.randn(4, 5, width, width), torch.randint(1, 999, (4, 5))
    candidates, tokens = torch.rand(4, 5, 200).argsort()[..., :width], place(torch.full((4, 5), -7))
    given = {"scores": scores, "candidates": candidates, "draft_positions": positions}
    given |= {"draft_owners": [[slot] * 5 for slot in owners], "temperatures": temperatures}
    given = {name: place(values) for name, values in (given | {"seeds": seeds}).items()}
    launch_groups("walk_candidates", 4, tokens=tokens, drafts=5, width=width, **given)
    for row, slot in enumerate(owners[:3]):
        noise, chosen = reference.gumbel_noise(seeds[[slot]], positions[row] - 1, 200), 0
        for draft, own in enumerate(candidates[row]):
            chosen = (scores[row, draft, chosen] + temperatures[slot] * noise[draft, own]).argmax()
            assert tokens[row, draft] == own[chosen]
    assert tokens[3].tolist() == [-7] * 5
