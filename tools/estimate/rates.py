"""Every number that the cycle model takes on trust, with its source.

None may be fitted to our own kernels. `make estimate ARGS=--check` compares the model with
published measurements of other code.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tools.simulator.cards import SimulatedCard

OUTLOOKS = ("optimistic", "pessimistic")

_IGC = "intel-graphics-compiler, visa/LocalScheduler/LatencyTable.{h,cpp}"
_B70_NOTES = "measured on a B70 by urakozz/intel-arc-inference-server"
ASSUMED = "assumed"


class Range(NamedTuple):
    """A value under each of the two outlooks."""

    optimistic: float
    pessimistic: float


Value = float | Range


@dataclass(frozen=True)
class Rate:
    """One parameter of the cycle model, with its meaning and its source."""

    value: Value | Mapping[str, Value]  # the same for all cards, or by a card's name
    meaning: str
    source: str

    def of(self, card: SimulatedCard, outlook: str) -> float:
        value = self.value[card.name] if isinstance(self.value, Mapping) else self.value
        return getattr(value, outlook) if isinstance(value, Range) else value


def _by_generation(alchemist: Value, battlemage: Value) -> dict[str, Value]:
    return {"a770": alchemist, "b580": battlemage, "b70": battlemage}


# These go to the model of a core under the same names. The default unit is the cycle.
CORE = {
    "alu_latency": Rate(10, "until an ALU result is in a register", _IGC),
    "accumulator_latency": Rate(6, "until it is in an accumulator", _IGC),
    "flag_latency": Rate(16, "until a comparison is in a flag", _IGC),
    "math_cycles": Rate(4, "that the math unit takes for a register of values", _IGC),
    "math_latency": Rate(_by_generation(17, 21), "until its result is there", _IGC),
    "branch_latency": Rate(23, "of a branch that is taken", _IGC),
    "barrier_latency": Rate(30, "from a barrier's last signal to its release", _IGC),
    "send_read_cycles": Rate(8, "until a message has left, plus one for each register", _IGC),
    "dispatch_cycles": Rate(Range(1, 4), "between two threads that start on a core", ASSUMED),
    "dpas_row_cycles": Rate(2, "for each row of a dpas", "derived from the rated TOPS"),
    "dpas_least_cycles": Rate(8, "of any dpas, which reads eight registers of B", ASSUMED),
    "dpas_latency": Rate(_by_generation(16, 17), "after those; 32 and 33 in all for 8 rows", _IGC),
    "local_latency": Rate(Range(28, 45), "of local memory", f"{_IGC}; pessimistic: {ASSUMED}"),
    "l1_latency": Rate(Range(45, 80), "of a hit in L1", f"{_IGC}; pessimistic: {ASSUMED}"),
    "l2_latency": Rate(Range(200, 350), "of a hit in L2", f"{_IGC}; pessimistic: {ASSUMED}"),
    "dram_latency": Rate(Range(600, 1100), "of a miss in L2, on an idle bus", ASSUMED),
    "l1_bytes": Rate(
        _by_generation(128, Range(256, 128)), "bytes a cycle of L1 and local memory", ASSUMED
    ),
    "l2_bytes": Rate(Range(64, 32), "bytes a cycle between a core and L2", ASSUMED),
    "sharers_wait_for_dram": Rate(
        Range(False, True),
        "whether work-groups that share a tensor larger than L2 all wait for DRAM, or only one",
        ASSUMED,
    ),
}

CARD = {
    "clock": Rate(
        {"a770": 2.1e9, "b580": 2.85e9, "b70": 2.8e9},
        "Hz under load",
        f"B580 and B70: derived from their rated 233 and 367 TOPS; A770: {ASSUMED}",
    ),
    "dram_share": Rate(
        _by_generation(Range(0.95, 0.80), Range(0.98, 0.90)),
        "of the rated bandwidth that streaming reads get",
        f"0.98: 590 to 601 of 608 GB/s, {_B70_NOTES}; the others: {ASSUMED}",
    ),
    "l2_size": Rate(
        {"a770": 16 << 20, "b580": 18 << 20, "b70": 24 << 20},
        "bytes",
        "published specifications, at second hand",
    ),
    "l1_size": Rate(
        _by_generation(192 << 10, 256 << 10), "bytes of L1 and local memory in a core", ASSUMED
    ),
    "local_size": Rate(
        128 << 10,
        "bytes of those that can be local memory",
        f"Xe2: the driver's limit for a work-group; A770: {ASSUMED}",
    ),
    "groups_per_core": Rate(32, "work-groups that a core holds, if they use a barrier", ASSUMED),
    "launch_gap": Rate(
        Range(0.73e-6, 2.95e-6),
        "seconds between the kernels of a replayed graph",
        f"the gap, and the whole of a tiny kernel, {_B70_NOTES}; A770: {ASSUMED} the same",
    ),
    "library_share": Rate(
        _by_generation(Range(0.70, 0.43), Range(0.88, 0.70)),
        "of XMX's peak that oneDNN's large GEMMs get; they are not simulated",
        f"0.88: a hand-written GEMM, {_B70_NOTES}; 0.43: oneMKL's 58.7 TFLOP/s on an A770 "
        f"(ollama, pull request 2458); the others: {ASSUMED}",
    ),
}
RATES = CORE | CARD


def use_measured(card: str, values: Mapping[str, float]) -> None:
    """Replaces rates by those measured on `card`, which is then the only one that they are for."""
    for name, value in values.items():
        rate = replace(RATES[name], value={card: value}, source="measured by `vllm-arc report`")
        RATES[name] = (CORE if name in CORE else CARD)[name] = rate


def local_allocation(card: SimulatedCard, size: int) -> int:
    """Returns the bytes of SLM that a work-group gets when it asks for `size`.

    The driver rounds up to one of a few sizes (compute-runtime, alignSlmSizePerThreadGroup).
    """
    sizes = [0, 1, 2, 4, 8, 16, 32, 64, 128, *((24, 48, 96) if card.card.target == "xe2" else ())]
    return min(kib << 10 for kib in sizes if kib << 10 >= size)


def rated_bandwidth(card: SimulatedCard) -> float:
    """Returns the card's rated memory bandwidth, in bytes per second."""
    assert card.card.bandwidth
    return card.card.bandwidth * 1e9


def peak_operations(card: SimulatedCard) -> float:
    """Returns XMX's peak operations per second on 16-bit values.

    A row of a dpas is 16 multiply-adds in each lane.
    """
    row = 2 * 16 * card.register_bytes // 4
    rows = CARD["clock"].of(card, "optimistic") / CORE["dpas_row_cycles"].of(card, "optimistic")
    return row * rows * card.engines_per_core * card.card.cores
