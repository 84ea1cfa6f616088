"""The kernels of host staging. One device plays every rank in turn."""

import pytest
import torch

from tests.support.memory import assert_matches, place, random
from vllm_arc.ops import norm, reference
from vllm_arc.ops.staging import Norm, Slots

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")
SLOT_BYTES = 3 << 14


def ranks_of(count, rounds=0):
    flags = place(torch.zeros(count, 16), torch.int32)
    data = torch.empty(2, count, SLOT_BYTES, dtype=torch.uint8, device=flags.device)
    ranks = [Slots(flags, data, rank) for rank in range(count)]
    for slots in ranks:
        slots.state[0] = flags[slots.rank, 0] = rounds
    return ranks


def publish(ranks, parts):
    """The last rank finds every flag up, so its card may wait for them."""
    for slots, part in zip(ranks, parts, strict=True):
        slots.publish(part, polls=int(slots is ranks[-1]))


@pytest.mark.parametrize(("count", "start"), [(1, 0), (8, 0), (4099, 0), (4100, 1), (12288, 0)])
@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_all_ranks_get_the_same_bits(kind, count, start):
    ranks = ranks_of(3)
    parts = [random(start + count, dtype=kind)[start:] for _ in ranks]
    publish(ranks, parts)
    for slots, x in zip(ranks, parts, strict=True):
        slots.sum(total := torch.empty_like(x), x)
        assert torch.equal(total, reference.sum_of_ranks(torch.stack(parts)))
        slots.gather((wider := x.new_empty(3, count + 3))[:, :count], x)
        assert torch.equal(wider[:, :count], torch.stack(parts)) and wider[:, count:].isnan().all()


@pytest.mark.parametrize(("rows", "width"), [(1, 8), (3, 1160), (2, 8200)])
@pytest.mark.parametrize("has_residual", [False, True])
def test_the_norm_is_that_of_the_rounded_sum(dtype, rows, width, has_residual):
    ranks = ranks_of(2)
    *parts, residual = (random(rows, width, dtype=dtype) for _ in range(3))
    weights = Norm(random(width, dtype=dtype) if width > 8 else None, 1e-5, float(has_residual))
    publish(ranks, parts)
    out, total = torch.empty_like(residual), torch.empty_like(residual)
    summed = reference.sum_of_ranks(torch.stack(parts))
    if has_residual:
        ranks[1].sum(out, parts[1], weights, residual, total)
        expected, _ = reference.add_rms_norm(summed, residual, *weights)
        assert torch.equal(total, norm.add_rms_norm(summed, residual, *weights)[1])
    else:
        ranks[1].sum(out, parts[1], weights)
        expected = reference.rms_norm(summed, *weights)
    assert_matches(out, expected)


@pytest.mark.parametrize("before", [0, 2**31 - 2, -2], ids=["new", "sign", "wrap"])
def test_a_rank_may_be_a_round_ahead(before):
    first, second = ranks = ranks_of(2, before)
    rounds = [[random(40, dtype=torch.float16) for _ in ranks] for _ in range(4)]
    first.publish(rounds[0][0])
    for (x, y), following in zip(rounds, [*rounds[1:], rounds[0]], strict=True):
        second.publish(y, polls=1)
        first.sum(one := torch.empty_like(x), x)
        first.publish(following[0])
        second.sum(other := torch.empty_like(y), y)
        assert torch.equal(one, other) and torch.equal(one, x + y)


@pytest.mark.parametrize("before", [0, 2**31 - 1, -1], ids=["new", "sign", "wrap"])
def test_a_rank_that_waits_in_vain_gives_up(before):
    slots, _ = ranks_of(2, before)
    x, indices = random(40, dtype=torch.float16), place(range(1, 6), torch.int32)
    slots.publish(x, polls=50)
    assert slots.flags[:, 1].tolist() == [1, 0]
    slots.sum(total := torch.empty_like(x), x)
    slots.gather(parts := x.new_empty(2, 40), x)
    assert total.isnan().all() and parts.isnan().all()
    # The other rank may still come, so what was published must stay. Nor does it wait again.
    flags, data = slots.flags.clone(), slots.data.clone()
    slots.publish(indices, polls=1 << 60)
    assert torch.equal(slots.flags, flags) and torch.equal(slots.data, data)
    slots.gather(parts := indices.new_empty(2, 5), indices)
    assert not parts.any()


def test_a_part_must_fit_its_slot():
    with pytest.raises(ValueError, match=f"at most {SLOT_BYTES} bytes"):
        ranks_of(1)[0].publish(random(SLOT_BYTES, dtype=torch.float16))
