"""Small kernels that are right, and others that a card would punish."""

import re

import pytest
import torch

from tools.simulator import Fault, native, standalone
from tools.simulator.binary import Binary

SOURCE = """#include "xe/uniform.hpp"
using namespace xe;
struct Probe {{
  Out<i32> x;
  i32 n;
  static constexpr int kLocalBytes = 256;
  XE_FN void run(Local<u8> memory) const {{
    [[maybe_unused]] const auto local = reinterpret_cast<Local<i32>>(memory);
    [[maybe_unused]] const int i = group_id() * thread_count() + thread_id();
    {}
  }}
}};
XE_ENTRY(probe, Probe)
"""


@pytest.fixture
def probe(simulated, tmp_path):
    return lambda body: standalone.compile_source(
        "probe", SOURCE.format(body), simulated.simulated, tmp_path
    )


def run(binary, x, n=0, groups=1, work_items=32):
    launch = standalone.launch(binary, groups, work_items, x=x, n=n)
    native.run(binary.program, launch, range(groups))
    return x


def zeros(count):
    return torch.zeros(count, dtype=torch.int32)


def failing_line(binary, problem, *arguments, **settings):
    """The line of assembly that the fault names."""
    with pytest.raises(Fault, match=problem) as fault:
        run(binary, *arguments, **settings)
    number = re.match(rf"probe, line (\d+) of {re.escape(str(binary.listing))}: ", str(fault.value))
    return binary.listing.read_text().splitlines()[int(number[1]) - 1]


def test_lanes_that_diverge_in_nested_loops(probe):
    binary = probe("""int steps = 0;
    for (u32 start = x[i]; start > 0; start /= n) {
      if (start % 5 == 0) continue;
      for (u64 v = start; v != 1; ++steps) {
        if (steps > 150) { x[i] = -1; return; }
        v = v % 2 ? 3 * v + 1 : v / 2;
      }
    }
    x[i] = steps;""")

    def expected(start):
        steps = 0
        while start:
            v = start if start % 5 else 1
            while v != 1:
                if steps > 150:
                    return -1
                v, steps = 3 * v + 1 if v % 2 else v // 2, steps + 1
            start //= 7
        return steps

    starts = torch.randint(3000, (256,), generator=torch.Generator().manual_seed(0)).int()
    wanted = list(map(expected, starts.tolist()))
    assert -1 in wanted and run(binary, starts, n=7, groups=4, work_items=64).tolist() == wanted


def test_integer_division_and_wide_products(probe):
    """The compiler builds these from rounding modes, accumulators and carries."""
    binary = probe("""const i32 a = x[2 * i], b = x[2 * i + 1];
    x[2 * i] = a / b ^ u32(~a) % u32(b);
    x[2 * i + 1] = (i64(a) * b - u64(u32(a)) * u32(n)) >> 29;""")
    generator = torch.Generator().manual_seed(0)
    pairs = torch.randint(-(2**31) + 1, 2**31, (4096, 2), generator=generator)
    pairs[:, 1] = pairs[:, 1] >> torch.randint(31, (4096,), generator=generator) | 1
    a, b = pairs.T
    first = a.div(b, rounding_mode="trunc") ^ ~a % 2**32 % (b % 2**32)
    second = (a * b - a % 2**32 * (2**31 - 5)) >> 29
    actual = run(binary, pairs.int(), n=2**31 - 5, groups=128)
    assert torch.equal(actual, torch.stack([first, second], 1).int())


def test_an_access_outside_the_tensors(probe):
    binary, wide = probe("x[i] = x[i + n];"), zeros(99)
    run(binary, wide[:33], n=1)
    assert "load.ugm" in failing_line(
        binary, "load.*byte 128 of 'x', which has 128", wide[:32], n=1
    )
    assert "load.ugm" in failing_line(binary, "load.*byte -4 of 'x'", wide[1:], n=-1)
    assert "store.ugm" in failing_line(probe("x[i] = n;"), "store.*outside", wide[:31])


def test_local_memory_is_bounded_and_starts_poisoned(probe):
    binary = probe("local[i + n] = i; barrier(); x[i] = local[i + 16];")
    assert run(binary, zeros(32)).tolist() == [*range(16, 32), *[-1] * 16]
    assert "store.slm" in failing_line(binary, "256 bytes of local memory", zeros(32), n=33)


def test_a_missing_barrier_gives_a_wrong_result(probe):
    body = "local[i] = i; {} x[i] = local[n - i];"
    assert run(probe(body.format("barrier();")), zeros(32), n=31).tolist() == [*range(32)][::-1]
    assert -1 in run(probe(body.format("")), zeros(32), n=31)


def test_a_misaligned_block_access(probe):
    binary = probe("x[i] = load_block(In<u32>(In<u8>(x) + n)).word[3];")
    run(binary, zeros(128), n=16)
    assert "t.a64" in failing_line(binary, "block access is misaligned", zeros(128), n=2)


@pytest.mark.parametrize("simulated", ["simulated-b580"], indirect=True)
def test_the_limits_of_a_2d_block(probe):
    binary = probe("""u32 words[8];
    xmx::load_2d_transposed(words, x + x[0], x[1], x[2], x[3], 12, 0);
    x[256 + i] = words[2] + words[4];""")

    def surface(start=16, width=64, height=9, pitch=80):
        x = torch.arange(512).int()
        x[:4] = torch.tensor([start, width, height, pitch])
        return x

    # A lane gets a row. Columns from 16 on and rows from 9 on lie outside, and read as zero.
    loaded = run(binary, surface(), work_items=16)[256:272]
    assert loaded.tolist() == [16 + 20 * row + 14 if row < 9 else 0 for row in range(16)]
    for change, rule in [
        ({"start": 8}, "base must"),
        ({"width": 60}, "bytes wide"),
        ({"height": 0}, "rows"),
        ({"pitch": 72}, "pitch"),
        ({"pitch": 1024}, "outside the launch's tensors"),
    ]:
        assert "load_block2d" in failing_line(binary, rule, surface(**change), work_items=16)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("if (subgroup_id() == n) return; barrier(); x[i] = 1;", "sub-group 1 has ended"),
        (
            "if (subgroup_id() == n) { barrier(); x[i] = local[1]; } "
            "else { local[i] = n; global_barrier(); }",
            "sub-group 1 waits at line",
        ),
        ("if (lane() > n) barrier(); x[i] = 1;", "only some lanes"),
    ],
    ids=["ended", "another", "some lanes"],
)
def test_a_mismatched_barrier(body, problem, probe):
    assert "sync.bar" in failing_line(probe(body), f"mismatched barrier.*{problem}", zeros(32), n=1)


@pytest.mark.parametrize(
    ("known", "unknown"),
    [(" shl ", " ror "), (" shl ", " shl (sat)"), ("store.ugm", "store_quad.ugm")],
    ids=["opcode", "modifier", "message"],
)
def test_an_unknown_instruction(known, unknown, probe, simulated):
    listing = probe("x[i] = n;").listing
    text = listing.read_text()
    line = text[: text.index(known)].count("\n") + 1
    listing.write_text(text.replace(known, unknown, 1))
    with pytest.raises(Fault, match=f"probe, line {line} of .*: unknown instruction"):
        Binary("probe", listing, "__sycl_kernel_probe", simulated.simulated)


def test_a_work_group_that_a_core_cannot_hold(simulated):
    binary = Binary.compile(simulated.manifest.kernels["prefill_bf16_64"], simulated.simulated)
    with pytest.raises(Fault, match=r"prefill_bf16_64.*up to 512"):
        standalone.launch(binary, 1, 1024)


@pytest.mark.parametrize("simulated", ["simulated-a770"], indirect=True)
def test_a_fused_pair_executes_each_dpas_together(probe):
    body = """Accumulator<8> sums{{}};
    FragmentA<f16, 8> a;
    FragmentB<f16> b;
    for (int r = 0; r < 8; ++r) a.element[r] = b.pair[r] = 0x3c003c00;
    const int steps = {}(x[i - lane()]);
    _Pragma("nounroll") for (int step = 0; step < steps; ++step) multiply_add(sums, a, b);
    x[i] = sums.value[0][7];"""
    steps = torch.tensor([1, 1, 3, 3]).int().repeat_interleave(8)
    apart, fused = probe(body.format("")), probe(body.format("group_uniform"))
    assert fused.fused and not apart.fused
    assert torch.equal(run(fused, steps.clone()), 16 * steps)
    assert torch.equal(run(apart, steps.roll(8)), 16 * steps.roll(8))
    assert "dpas" in failing_line(fused, "only one thread of a fused pair", steps.roll(8))
    assert "dpas" in failing_line(fused, "only one thread of a fused pair", steps, work_items=24)
