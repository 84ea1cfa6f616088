"""The cycle model's rules, on assembly short enough to time by hand, at made-up rates."""

import pytest
import torch

from tools.estimate.rates import CORE
from tools.simulator import assembly, native
from tools.simulator.binary import memory_of

ROUND = {
    "alu_latency": 10,
    "flag_latency": 50,
    "branch_latency": 20,
    "barrier_latency": 30,
    "math_cycles": 4,
    "dpas_row_cycles": 2,
    "dpas_latency": 100,
    "l1_latency": 40,
    "l2_latency": 200,
    "dram_latency": 1000,
    "l1_bytes": 1024,
    "l2_bytes": 1024,
    "sharers_wait_for_dram": False,
}
END = "(W) send.gtwy (1|M0) null r0 null:0 0x0 0x02000010 {EOT%s} // wr:1+0, rd:0; end of thread"
# The payload starts with the tensor's address. Each work-group reads its own 4 KiB of it.
OWN_ADDRESS = [
    "(W) shl (1|M0) r2.0<1>:q r0.1<0;1,0>:ud 12:w",
    "(W) add (1|M0) r2.0<1>:q r2.0<0;1,0>:q r1.0<0;1,0>:q",
]
BARRIER = [
    "(W) mov (2|M0) r3.10<1>:ub r0.11<0;1,0>:ub",
    "(W) send.gtwy (1|M0) null r3 null:0 0x0 0x02000004 // wr:1+0, rd:0; signal barrier",
    "(W) sync.bar 0x0",
]


def add(kind="f", marks=""):
    return f"add (16|M0) r9.0<1>:{kind} r8.0<1;1,0>:{kind} r8.0<1;1,0>:{kind} {{{marks}}}"


def load(line, marks, to="r9"):
    what = f"wr:1+0, rd:{int(to != 'null')}; load.ugm.d32x16t.a64.flat[A+{64 * line:#x}]"
    return f"(W) send.ugm (1|M0) {to} r2 null:0 0x0 0x0 {{{marks}}} // {what}"


@pytest.fixture
def traced(tmp_path):
    memory = torch.zeros(64 << 10)

    def trace(lines, awaits="", groups=1, threads=1):
        (listing := tmp_path / "listing.asm").write_text("\n".join([*lines, END % awaits]))
        program = native.Program("test", "", 16, 64, 128, assembly.parse(listing, "test"))
        launch = native.Launch(
            grid=(groups, 1, 1),
            threads=threads,
            payload=list(memory.data_ptr().to_bytes(32, "little")),
            inline_bytes=32,
            tensors=[memory_of("memory", memory)],
        )
        return program, native.trace(program, launch, range(groups))

    return trace


def replay(program, trace, **changes):
    part = {"cores": 1, "engines_per_core": 1, "resident_groups": 1, "dram_bytes": 1024}
    part |= {"l1_size": 1 << 16, "l2_size": 1 << 20, "own_shares": [1], **changes}
    rates = native.Rates(**dict.fromkeys(CORE, 0) | ROUND)
    return native.replay(program, trace, rates, native.Slice(**part))


@pytest.mark.parametrize(
    ("lines", "cycles"),
    [
        ([add()] * 5, 5),
        ([add(), *[add(marks="F@1")] * 4], 41),
        ([add(), add(), add(marks="F@2")], 11),
        ([add(), add(marks="I@1")], 2),
        ([add("d"), add(marks="A@1")], 11),
        (["cmp (16|M0) (eq)f1.0 null<1>:d r0.1<0;1,0>:d 0:w", "(f1.0) " + add()], 51),
        (["(W) jmpi L1", add(), "L1:"], 20),
        (["dpas.8x8 (16|M0) r16:f null:f r24:hf r32.0:hf {$1}", add(marks="$1.src")], 17),
        (["dpas.8x8 (16|M0) r16:f null:f r24:hf r32.0:hf {$1}", "sync.allwr ($1,$2)"], 117),
    ],
    ids=["free", "chain", "distance", "other pipe", "all", "flag", "jump", "sources", "result"],
)
def test_a_thread_obeys_its_marks(lines, cycles, traced):
    assert replay(*traced(lines)).cycles == cycles


def test_threads_share_a_pipe_and_not_two(traced):
    floats = traced([add()] * 100, threads=4)
    assert replay(*floats).cycles == pytest.approx(400, abs=4)
    assert replay(*floats, engines_per_core=4).cycles == 100
    assert replay(*traced([add(), add("d")] * 50, threads=4)).cycles == pytest.approx(200, abs=4)


def test_serial_loads_cost_a_round_trip_each(traced):
    def cycles_and_waits(*lines):
        program, trace = traced([*OWN_ADDRESS, *lines], awaits=",$1.dst")
        return round(replay(program, trace).cycles, -2), sum(
            native.count(program, trace).serial_waits
        )

    assert cycles_and_waits(load(0, "$0"), load(1, "$1"), add(marks="$0.dst")) == (1000, 1)
    assert cycles_and_waits(load(0, "$0"), add(marks="$0.dst"), load(1, "$1")) == (2000, 2)
    assert cycles_and_waits(load(0, "$1"), load(1, "$1")) == (2000, 2)  # the token is taken
    assert cycles_and_waits(load(0, "$1"), load(0, "$1")) == (1000, 2)  # a hit in L1
    assert cycles_and_waits(load(1, "$0", "null"), load(0, "$1"), load(1, "$1")) == (1000, 2)
    to_l2 = load(1, "$0", "null").replace(".flat", ".uc.ca.flat")
    assert cycles_and_waits(to_l2, load(0, "$1"), load(1, "$1")) == (1200, 2)


def test_waves_and_the_tail(traced):
    nine = traced([*OWN_ADDRESS, load(0, "$1")], awaits=",$1.dst", groups=9)
    waves = [round(replay(*nine, cores=2, resident_groups=n).cycles / 1000) for n in (1, 2, 4, 5)]
    assert waves == [5, 3, 2, 1]
    steady = replay(*nine, resident_groups=8, steady=True)
    assert steady.instructions / steady.cycles == pytest.approx(8 * 4 / 1000, rel=0.2)


def test_bandwidth_and_lines_that_other_cores_fetch(traced):
    stream = traced([*OWN_ADDRESS, *(load(i, f"${i}") for i in range(32)), "sync.allwr null"])
    alone, shared = (replay(*stream, dram_bytes=0.01, own_shares=[share]) for share in (1, 0.25))
    assert alone.cycles == pytest.approx(32 * 6400, rel=0.01) and alone.busy["DRAM"] > 0.99
    assert shared.cycles == pytest.approx(8 * 6400, rel=0.03)


def test_a_barrier_waits_for_the_slowest_thread(traced):
    second = ["(W) cmp (1|M0) (eq)f0.0 null<1>:d r0.8<0;1,0>:ub 0:w", "(W&f0.0) jmpi L1"]
    first = ["(W&~f0.0) jmpi L2", *[add()] * 500, "L2:"]
    work = [*second, *[add()] * 1000, "L1:"]
    apart, together = (
        replay(*traced([*work, *between, *first], threads=2), engines_per_core=2)
        for between in ([], BARRIER)
    )
    assert round(apart.cycles, -2) == 1100 and round(together.cycles, -2) == 1600
    assert together.waits["barriers"] > 0.3
