"""The Mamba-2 kernels against the token-by-token reference. Unused pages are NaN."""

import random
from dataclasses import dataclass, replace

import pytest
import torch

from tests.support import devices, memory
from tests.support.memory import assert_matches, place
from tests.support.state_pages import assert_same_pages, paged_batch
from vllm_arc.ops import launch_geometry, reference
from vllm_arc.ops.mamba import GatedNorm, MambaParams, gated_norm, mamba2
from vllm_arc.ops.state_pages import StateBatch
from vllm_arc.selftest import checks
from vllm_arc.selftest.problems.operands import copied

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# The chunked kernels round six operands of the tile to 16 bits.
CHUNKED_ROUNDINGS = 2


@dataclass
class Problem:
    projected: torch.Tensor
    conv_states: torch.Tensor
    states: torch.Tensor
    batch: StateBatch
    params: MambaParams
    norm: GatedNorm | None

    def run(self):
        out = self.projected.new_empty(len(self.projected), self.params.width)
        mamba2(out, *vars(self).values())
        return out[: int(self.batch.cu_q_lens[-1])]

    def with_own_pages(self, **changes):
        pages = {"conv_states": self.conv_states.clone(), "states": self.states.clone()}
        return replace(self, **pages, **changes)

    def check(self):
        """The norm would magnify the error of an output that nearly cancels, so it is checked
        apart, on the kernels' own outputs."""
        copy = copied(replace(self, norm=None), torch.device("cpu"))
        expected, conv_states, states = (
            x.to(self.states.device)
            for x in (reference.mamba2(*vars(copy).values()), copy.conv_states, copy.states)
        )
        y, chunked = self.with_own_pages(norm=None).run(), self.batch.has_long
        # A 16-bit state is rounded after each token, and a near tie may go the other way.
        narrow = states.dtype != F32 and self.batch.short_tokens > 1
        if chunked or narrow:
            eps = max(torch.finfo(y.dtype).eps, torch.finfo(states.dtype).eps * narrow)
            errors, sizes = (x.norm(dim=-1) for x in (y - expected, expected))
            assert (errors <= CHUNKED_ROUNDINGS * eps * sizes.clamp(min=sizes.median())).all()
        else:
            assert_matches(y, expected)
        normed = reference.gated_norm(y, self.projected, self.norm, self.params.groups)
        assert_matches(self.run(), normed)
        assert_same_pages(self, conv_states, states, chunked)


def problem(
    lengths, dtype=BF16, heads=(1, 2), sizes=(64, 128), stored=F32, page_tokens=0, short_tokens=1
):
    """`lengths` holds (q_len, kv_len) pairs, `heads` the numbers of groups and of heads, and
    `sizes` those of a head and of its state."""
    width = heads[1] * sizes[0]
    channels = width + 2 * heads[0] * sizes[1]
    params = MambaParams(
        heads[0],
        *sizes,
        memory.random(4, channels, dtype=dtype, scale=0.5),
        memory.random(channels, dtype=dtype, scale=0.5),
        place(torch.logspace(-2.5, 1.5, heads[1])),  # from remembering all to forgetting at once
        memory.random(heads[1], dtype=F32),
        memory.random(heads[1], dtype=F32),
    )
    shape = heads[1], *sizes
    *pages, batch = paged_batch(lengths, channels, shape, dtype, stored, page_tokens, short_tokens)
    batch = replace(batch, has_long=max(q_len for q_len, _ in lengths) > short_tokens)
    rows = sum(q_len for q_len, _ in lengths) + 2  # two are padding
    projected = memory.random(rows, width + channels + heads[1], dtype=dtype)
    norm = GatedNorm(memory.random(width, dtype=dtype), 1e-5)
    return Problem(projected, *pages, batch, params, norm)


@pytest.mark.parametrize("stored", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize(
    "lengths",
    [[(1, 1), (1, 9), (0, 0)], [(1, 5), (37, 37), (2, 2), (18, 30)]],
    ids=["decode", "mixed"],
)
def test_batches(lengths, stored, dtype):
    problem(lengths, dtype, stored=stored).check()


@pytest.mark.parametrize(
    ("heads", "sizes"),
    [
        ((2, 6), (80, 64)),
        ((1, 19), (8, 8)),
        ((4, 4), (24, 72)),
        ((1, 1), (128, 256)),
        ((2, 2), (16, 136)),
    ],
    ids=str,
)
@pytest.mark.slow_if_simulated
def test_heads_and_sizes(heads, sizes):
    for lengths in ([(1, 4)], [(1, 2), (21, 25)]):
        problem(lengths, heads=heads, sizes=sizes).check()


@pytest.mark.parametrize(("tokens", "sizes", "stored"), [(16, (32, 128), F32), (8, (24, 256), F16)])
@pytest.mark.slow_if_simulated
def test_the_most_drafts(tokens, sizes, stored):
    lengths = [(tokens, 19), (1, 4)]
    problem(lengths, sizes=sizes, stored=stored, page_tokens=16, short_tokens=tokens).check()


@pytest.mark.parametrize("lengths", [[(1, 4)], [(17, 20)]], ids=["decode", "prefill"])
def test_limits_of_dt_and_other_norms(lengths):
    usual = problem(lengths, heads=(2, 4), sizes=(16, 16))
    replace(usual, params=replace(usual.params, dt_limits=(0.5, 0.9))).check()
    for norm in (replace(usual.norm, weight=None), replace(usual.norm, gate_last=True)):
        replace(usual, norm=norm).check()


@pytest.mark.parametrize(
    ("heads", "sizes", "stored", "span", "norms"),
    [
        ((2, 6), (24, 16), F32, 1, False),
        ((2, 6), (24, 16), F16, 3, True),
        ((1, 16), (64, 24), F32, 8, True),
        ((1, 8), (128, 16), BF16, 4, False),
    ],
    ids=str,
)
def test_the_plans_of_larger_batches_give_the_same(heads, sizes, stored, span, norms, monkeypatch):
    """There a work-group takes several heads, and the norm may be a launch of its own."""
    usual = problem([(1, 4), (1, 1)], heads=heads, sizes=sizes, stored=stored)
    other, compared = usual.with_own_pages(), usual.with_own_pages()
    expected, plan = usual.run(), launch_geometry.mamba_step
    monkeypatch.setattr(
        launch_geometry, "mamba_step", lambda *given: plan(*given)._replace(span=span, norms=norms)
    )
    other.check()
    assert_matches(compared.run(), expected.float())
    assert_same_pages(compared, usual.conv_states, usual.states, chunked=False)
    pages = usual.batch.page_table[:, 0]
    assert torch.equal(other.states[pages], usual.states[pages])


def test_a_norm_over_two_ranks():
    """Each half is more than a work-group covers at once."""
    y, gates = memory.random(2, 3, 2 * 4200, dtype=BF16)
    weight = memory.random(2 * 4200, dtype=BF16)
    expected = reference.gated_norm(y, gates, GatedNorm(weight, 1e-5), 1)
    others = reference.gated_norm(y, gates, GatedNorm(None, 0), 1)[:, 4200:].square().sum(1, True)
    own = y[:, :4200]
    gated_norm(own, gates, GatedNorm(weight[:4200], 1e-5), 1, lambda sums: sums + others, 2)
    assert_matches(own, expected[:, :4200])


def test_a_huge_step_forgets_only_what_came_before():
    """B and C are positive, since one token's C . B is then nearly all of an output."""
    hard = problem([(40, 45)], sizes=(16, 32))
    hard.params.conv_bias[32:] = 4
    hard.projected[[2, 18], -2:] = 300
    hard.check()


@pytest.mark.slow
def test_every_length_up_to_100(each_device):
    lengths = (2, 15, 16, 17, 69) if devices.is_simulated(each_device) else range(1, 101)
    problem([(n, n) for n in lengths], F16, heads=(1, 2), sizes=(16, 32)).check()


@pytest.mark.slow
def test_8192_tokens(each_device):
    tokens = 256 if devices.is_simulated(each_device) else 8192
    problem([(tokens, tokens)], F16, sizes=(32, 128)).check()


@pytest.mark.parametrize("accepted", [0, 2, 4])
@pytest.mark.parametrize(("known", "stored"), [(7, F16), (13, F32), (11, BF16), (16, F32)], ids=str)
@pytest.mark.slow_if_simulated
def test_rejected_drafts_leave_no_trace(accepted, known, stored):
    """A step verifies four drafts beside a decode, at and across a block's end. The next step must
    be exactly what it is after the accepted tokens alone, one by one."""
    lengths = [(5, known + 5), (1, 4)]
    mixed = problem(lengths, sizes=(16, 32), stored=stored, page_tokens=16, short_tokens=5)
    plain = mixed.with_own_pages()
    mixed.check()

    def decode(within, token, end, source=None, redone=0):
        batch = replace(
            within.batch,
            kv_lens=place([end], torch.int32),
            cu_q_lens=place([0, 1], torch.int32),
            sources=place(source, torch.int32),
            journals=source and place([[redone, 0]], torch.int32),
        )
        return replace(within, projected=within.projected[token : token + 1], batch=batch).run()

    for t in range(1 + accepted):
        decode(plain, t, known + t + 1)
    source, end = (known + 4) // 16 + 1, known + accepted + 2
    assert torch.equal(decode(mixed, 6, end, [source], accepted), decode(plain, 6, end))
    if known < 16 < end:  # the finished block's page is what prefix caching hands to others
        page = mixed.batch.page_table[0, 0]
        assert torch.equal(mixed.states[page], plain.states[page])
        assert torch.equal(mixed.conv_states[page, :3], plain.conv_states[page, :3])


@pytest.mark.parametrize(("sizes", "stored"), [((40, 200), F32), ((8, 16), F16)], ids=str)
@pytest.mark.slow_if_simulated
def test_steps_with_drafts_that_cross_a_block_and_fall_back(sizes, stored):
    """The journal of the smaller heads takes two pages."""
    steps = problem([(4, 40)], BF16, (1, 3), sizes, stored, page_tokens=16, short_tokens=4)
    begin, source, redone = 9, 2, 0
    for accepted in (3, 0, 0, 2, 1):
        steps.batch.kv_lens.fill_(begin + 4)
        steps.batch.sources.fill_(source)
        steps.batch.journals[0, 0] = redone
        steps.projected.normal_()
        steps.check()
        begin, source, redone = begin + 1 + accepted, (begin + 3) // 16 + 1, accepted


def test_the_null_page_is_not_written():
    nobody = problem([(1, 1), (20, 20)], sizes=(16, 16))
    nobody.batch.page_table.zero_()
    nobody.check()
    assert nobody.states.isnan().all() and nobody.conv_states.isnan().all()


def test_pages_beyond_four_gibibytes():
    near = problem([(1, 3), (17, 20)], sizes=(32, 32))
    first, far = 2**30 // near.states[0].numel() + 7, {}
    for name in ("conv_states", "states"):  # only reserved: nothing touches the pages in between
        pages = getattr(near, name)
        far[name] = pages.new_empty(first + len(pages), *pages.shape[1:])
        far[name][first:] = pages
    batch = replace(near.batch, page_table=near.batch.page_table + first)
    assert torch.equal(replace(near, batch=batch, **far).run(), near.run())
    assert torch.equal(far["states"][first + 1 :], near.states[1:])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow_if_simulated
def test_random_batches(seed):
    draw = random.Random(seed)
    q_lens = [
        draw.choice([1, draw.randint(1, 8), draw.randint(1, 50)]) for _ in range(draw.randint(1, 4))
    ]
    groups = draw.randint(1, 2)
    problem(
        [(q, q + draw.choice([0, draw.randrange(60)])) for q in q_lens],
        heads=(groups, groups * draw.randint(1, 4)),
        sizes=(draw.choice([24, 64]), draw.choice([48, 128, 192])),
        stored=draw.choice([F32, F16, BF16]),
        page_tokens=draw.choice([0, 16, 48]),
        short_tokens=draw.randint(1, 8),
    ).check()


def test_bad_arguments_are_named():
    good = problem([(1, 3)])
    with pytest.raises(ValueError, match="multiples of 8 up to 128 and 256"):
        replace(good.params, state_size=512)
    with pytest.raises(ValueError, match="cannot share 3 groups"):
        replace(good.params, groups=3)
    with pytest.raises(ValueError, match="must have rows of"):
        replace(good, projected=good.projected[:, 1:]).run()
    with pytest.raises(ValueError, match="are not this layer's"):
        replace(good, states=good.states.mT).run()
    with pytest.raises(ValueError, match="one batch"):
        replace(good, batch=replace(good.batch, short_tokens=17)).run()
    with pytest.raises(ValueError, match="its norm's weight"):
        replace(good, norm=GatedNorm(good.norm.weight[:8], 1e-5)).run()


@pytest.mark.slow
def test_the_self_test_has_room_to_spare():
    """An output that nearly cancels must not fail a good card."""
    results = [checks.run(check) for check in checks.checks() if check.family == "mamba"]
    assert len(results) == 10 and max(result.error for result in results) < 0.7


@pytest.mark.parametrize("lengths", [[(1, 4), (1, 1)], [(17, 20)]], ids=["decode", "prefill"])
def test_a_projection_that_starts_at_an_odd_element(lengths):
    usual = problem(lengths, sizes=(16, 16))
    shifted = torch.nn.functional.pad(usual.projected, (1, 0))[:, 1:]
    replace(usual, projected=shifted).check()
