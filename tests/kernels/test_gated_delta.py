"""The gated delta kernels against the token-by-token reference. Unused pages are NaN."""

import random
from dataclasses import dataclass, replace

import pytest
import torch

from tests.support import devices, memory
from tests.support.memory import assert_matches, place
from tests.support.state_pages import assert_same_pages, paged_batch
from vllm_arc.ops import reference
from vllm_arc.ops.gated_delta import GatedDeltaParams, StateBatch, gated_delta
from vllm_arc.selftest.problems.operands import copied

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")

# The step is all fp32. The chunked kernels round eight operands of the tile to 16 bits, so an
# output that nearly cancels has the error of a typical one, which a tiny epsilon would magnify.
CHUNKED_ROUNDINGS, EPSILON = 4, 1e-4


@dataclass
class Problem:
    projected: torch.Tensor
    gate_inputs: torch.Tensor
    conv_states: torch.Tensor
    states: torch.Tensor
    batch: StateBatch
    rule: GatedDeltaParams

    def run(self):
        out = self.projected.new_empty(len(self.projected), self.rule.width)
        gated_delta(
            out,
            self.projected,
            self.gate_inputs,
            self.conv_states,
            self.states,
            self.batch,
            self.rule,
        )
        return out

    def check(self):
        # The reference is many small operations, which a GPU under a sanitizer takes minutes for.
        copy = copied(self, torch.device("cpu"))
        expected = reference.gated_delta(
            copy.projected, copy.gate_inputs, copy.conv_states, copy.states, copy.batch, copy.rule
        )
        expected, conv_states, states = (
            x.to(self.states.device) for x in (expected, copy.conv_states, copy.states)
        )
        out = self.run()
        chunked = int(self.batch.cu_q_lens.diff().max()) > self.batch.short_tokens
        if chunked:
            errors, sizes = (x.norm(dim=-1) for x in (out[: len(expected)] - expected, expected))
            assert (
                errors
                <= CHUNKED_ROUNDINGS * torch.finfo(out.dtype).eps * sizes.clamp(min=sizes.mean())
            ).all()
        else:
            # A 16-bit state is rounded after each token, and a near tie may go the other way.
            narrow = states.dtype != torch.float32 and self.batch.short_tokens > 1
            assert_matches(out[: len(expected)], expected, 5 if narrow else 1)
        assert out[len(expected) :].isnan().all(), "padding rows were written"
        assert_same_pages(self, conv_states, states, chunked)


def problem(
    lengths,
    dtype=torch.float16,
    heads=(1, 2),
    sizes=(128, 128),
    wide=True,
    page_tokens=0,
    short_tokens=1,
    state_dtype=None,
    **options,
):
    """`lengths` holds (q_len, kv_len) pairs; `heads` and `sizes` those of keys and of values.

    Every short sequence of several tokens keeps a journal.
    """
    channels = 2 * heads[0] * sizes[0] + heads[1] * sizes[1]
    rule = GatedDeltaParams(
        heads[0],
        sizes[0],
        memory.random(4, channels, dtype=dtype, scale=0.5),
        place(torch.logspace(-2.5, 1, heads[1])),  # from remembering all to forgetting at once
        memory.random(heads[1], dtype=torch.float32),
        memory.random(sizes[1], dtype=dtype),
        EPSILON,
        **options,
    )
    state_dtype, shape = state_dtype or (torch.float32 if wide else dtype), (heads[1], *sizes[::-1])
    pages = paged_batch(lengths, channels, shape, dtype, state_dtype, page_tokens, short_tokens)
    # Both are slices of a wider projection, and two rows are padding.
    both = memory.random(
        sum(q for q, _ in lengths) + 2, channels + rule.width + 2 * heads[1], dtype=dtype
    )
    return Problem(*both.split([channels + rule.width, 2 * heads[1]], 1), *pages, rule)


@pytest.mark.parametrize("wide", [True, False], ids=["f32-state", "16-bit-state"])
@pytest.mark.parametrize(
    "lengths",
    [[(1, 1), (1, 9), (0, 0)], [(1, 5), (37, 37), (2, 2), (18, 30)]],
    ids=["decode", "mixed"],
)
def test_batches(lengths, wide, dtype):
    problem(lengths, dtype, wide=wide).check()


@pytest.mark.parametrize("heads", [(2, 6), (4, 12), (2, 2), (1, 7)])
@pytest.mark.parametrize("grouped", [False, True])
def test_any_ratio_of_heads(heads, grouped):
    problem([(1, 4), (16, 16)], heads=heads, grouped=grouped).check()


@pytest.mark.parametrize("sizes", [(32, 64), (72, 8), (128, 104)])
def test_head_sizes(sizes):
    problem([(3, 7), (21, 25)], heads=(2, 4), sizes=sizes, short_tokens=3).check()


@pytest.mark.parametrize("wide", [True, False], ids=["f32-state", "16-bit-state"])
def test_fifteen_drafts(wide):
    problem([(16, 25), (1, 4)], sizes=(128, 32), wide=wide, page_tokens=16, short_tokens=16).check()


@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(torch.bfloat16, torch.float16), (torch.float16, torch.bfloat16)]
)
def test_states_in_the_other_16_bit_dtype(dtype, state_dtype):
    for lengths in ([(1, 9), (1, 1)], [(18, 30)]):
        problem(lengths, dtype, sizes=(64, 32), state_dtype=state_dtype).check()


def test_a_sigmoid_gate_and_negative_eigenvalues():
    problem([(1, 4), (20, 25)], sigmoid_gate=True, beta_scale=2.0).check()


def test_identical_keys_without_decay():
    """The triangular system is then as far from the identity as it gets."""
    hard = problem([(48, 48)])
    hard.projected[:, :256] = hard.projected[0, :256].clone()
    hard.gate_inputs.copy_(place([6, 6, -30, -30]))
    hard.check()


@pytest.mark.slow
def test_every_length_up_to_200(each_device):
    lengths = (2, 15, 16, 17, 69) if devices.is_simulated(each_device) else range(1, 201)
    problem([(n, n) for n in lengths], heads=(1, 1), sizes=(32, 32), sigmoid_gate=True).check()


@pytest.mark.slow
def test_8192_tokens(each_device):
    tokens = 256 if devices.is_simulated(each_device) else 8192
    problem([(tokens, tokens)], sizes=(128, 32)).check()


def test_eight_steps_with_a_16_bit_state():
    steps = problem([(1, 3), (1, 1)], wide=False)
    for _ in range(8):
        steps.check()
        steps.batch.kv_lens.add_(1)
        steps.projected.normal_()


@pytest.mark.parametrize(
    "accepted", [0, *(pytest.param(n, marks=pytest.mark.slow_if_simulated) for n in range(1, 5))]
)
@pytest.mark.parametrize(("known", "wide"), [(7, False), (13, True), (11, False), (16, True)])
def test_rejected_drafts_leave_no_trace(accepted, known, wide):
    """A step verifies four drafts beside a decode and a prefill, at and across a block's end. The
    next step must be exactly what it is after the accepted tokens alone, one by one."""
    lengths = [(5, known + 5), (1, 4), (70 if wide else 5, 75)]
    mixed = problem(lengths, sizes=(32, 32), wide=wide, page_tokens=16, short_tokens=5)
    plain = replace(mixed, conv_states=mixed.conv_states.clone(), states=mixed.states.clone())
    mixed.check()

    def decode(within, token, end, source=None, redone=0):
        batch = replace(
            within.batch,
            kv_lens=place([end], torch.int32),
            cu_q_lens=place([0, 1], torch.int32),
            sources=place(source, torch.int32),
            journals=source and place([[redone, 0]], torch.int32),
        )
        rows = slice(token, token + 1)
        return replace(
            within,
            projected=within.projected[rows],
            gate_inputs=within.gate_inputs[rows],
            batch=batch,
        ).run()

    for t in range(1 + accepted):
        decode(plain, t, known + t + 1)
    source, end = (known + 4) // 16 + 1, known + accepted + 2
    assert torch.equal(decode(mixed, 9, end, [source], accepted), decode(plain, 9, end))
    if known < 16 < end:  # the finished block's page is what prefix caching hands to others
        page = mixed.batch.page_table[0, 0]
        assert torch.equal(mixed.states[page], plain.states[page])
        assert torch.equal(mixed.conv_states[page, :3], plain.conv_states[page, :3])


@pytest.mark.parametrize(("sizes", "wide"), [((64, 40), True), ((16, 8), False)])
def test_steps_with_drafts_that_cross_a_block_and_fall_back(sizes, wide):
    """A step's own pages are those that it reads, shifted by a column either way or not at all. The
    journal of the smaller heads takes two pages."""
    steps = problem([(4, 40)], heads=(1, 3), sizes=sizes, wide=wide, page_tokens=16, short_tokens=4)
    begin, source, redone = 9, 2, 0
    for accepted in (3, 0, 0, 2, 1):
        steps.batch.kv_lens.fill_(begin + 4)
        steps.batch.sources.fill_(source)
        steps.batch.journals[0, 0] = redone
        steps.projected.normal_()
        steps.check()
        begin, source, redone = begin + 1 + accepted, (begin + 3) // 16 + 1, accepted


def test_the_null_page_is_not_written():
    nobody = problem([(1, 1), (20, 20)])
    nobody.batch.page_table.zero_()
    nobody.check()
    assert nobody.states.isnan().all() and nobody.conv_states.isnan().all()


def test_pages_beyond_four_gibibytes():
    near = problem([(1, 3), (17, 20)], sizes=(32, 32))
    first, far = 2**31 // near.states[0].numel() + 7, {}
    for name in ("conv_states", "states"):  # only reserved: nothing touches the pages in between
        pages = getattr(near, name)
        far[name] = pages.new_empty(first + len(pages), *pages.shape[1:])
        far[name][first:] = pages
    batch = replace(near.batch, page_table=near.batch.page_table + first)
    assert torch.equal(replace(near, batch=batch, **far).run()[:-2], near.run()[:-2])
    assert torch.equal(far["states"][first + 1 :], near.states[1:])


@pytest.mark.parametrize("seed", range(8))
def test_random_batches(seed, dtype):
    draw = random.Random(seed)
    q_lens = [
        draw.choice([1, draw.randint(1, 8), draw.randint(1, 50)]) for _ in range(draw.randint(1, 4))
    ]
    key_heads = draw.randint(1, 2)
    problem(
        [(q, q + draw.choice([0, draw.randrange(60)])) for q in q_lens],
        dtype,
        heads=(key_heads, key_heads * draw.randint(1, 4)),
        sizes=(draw.choice([48, 128]), draw.choice([24, 64])),
        wide=draw.random() < 0.7,
        page_tokens=draw.choice([0, 16, 48]),
        short_tokens=draw.randint(1, 8),
        grouped=draw.random() < 0.5,
    ).check()


def test_bad_arguments_are_named():
    good = problem([(1, 3)])
    with pytest.raises(ValueError, match="multiples of 8 up to 128"):
        replace(good.rule, key_size=256)
    with pytest.raises(ValueError, match="cannot share 3 key heads"):
        replace(good.rule, key_heads=3)
    with pytest.raises(ValueError, match="must have rows of"):
        replace(good, projected=good.projected[:, 1:]).run()
    with pytest.raises(ValueError, match="are not this layer's"):
        replace(good, states=good.states.mT).run()
    with pytest.raises(ValueError, match="one batch"):
        replace(good, batch=replace(good.batch, short_tokens=17)).run()
