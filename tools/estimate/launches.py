"""Estimates the time of one launch, by replaying a sample of its work-groups on the cycle model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tools.estimate.rates import (
    CARD,
    CORE,
    OUTLOOKS,
    Range,
    local_allocation,
    peak_operations,
    rated_bandwidth,
)
from tools.estimate.sampling import take_sample
from tools.estimate.trace_counts import Tally, resident_groups, tallies
from tools.simulator import native
from tools.simulator.binary import Binary
from tools.simulator.cards import SimulatedCard

_SATURATED = 0.85  # a unit that is this busy counts as the bottleneck


@dataclass(frozen=True)
class Outcome:
    """A launch's time and its bottleneck (`binds`) under one outlook, optimistic or pessimistic."""

    seconds: float  # with the gap before the next launch
    binds: str
    busy: Mapping[str, float] = field(default_factory=dict)  # each unit's share of the time
    waits: Mapping[str, float] = field(default_factory=dict)  # the share of thread time, by cause


@dataclass(frozen=True)
class Estimate:
    """A launch's outcomes under both outlooks."""

    kernel: str
    optimistic: Outcome
    pessimistic: Outcome
    # The rest is known for our own kernels.
    work_groups: int | None = None
    traced_groups: int | None = None
    resident_threads: int | None = None  # that a core can hold
    waves: float | None = None
    loop_pass: Tally | None = None


def seconds(estimates: list[Estimate]) -> Range:
    """Returns the total time of the launches under each outlook."""
    return Range(*(sum(getattr(one, outlook).seconds for one in estimates) for outlook in OUTLOOKS))


def _binds(timing: Any) -> str:
    """Names the bottleneck: a saturated unit, or else what the threads wait for most."""
    unit, share = max(timing.busy.items(), key=lambda item: item[1])
    waits = {cause: wait for cause, wait in timing.waits.items() if cause != "issue"}
    cause = max(waits, key=waits.__getitem__)
    return unit if share >= _SATURATED or cause == "busy pipes" else f"waits for {cause}"


def core_rates(card: SimulatedCard, outlook: str) -> Any:
    """Returns the latencies and throughputs of a core, for the native cycle model."""
    return native.Rates(**{name: rate.of(card, outlook) for name, rate in CORE.items()})


def estimate(
    binary: Binary,
    launch: Any,
    undo: Callable[[], None] = lambda: None,
    effort: int = 1,
    profile: Callable[[Any, Any], None] | None = None,
) -> tuple[Estimate, list[bool]]:
    """Returns a launch's estimate, and for each of its tensors whether it was stored to.

    `undo` takes back the effects of the work-groups that were traced. `profile` is called with the
    counts and the pessimistic timing.
    """
    card, groups = binary.card, math.prod(launch.grid)
    resident, sample = (
        resident_groups(binary, launch.threads),
        take_sample(binary, launch, undo, effort),
    )
    counts = native.count(binary.program, sample.trace)
    outcomes = []
    for outlook in OUTLOOKS:
        rate = {name: one.of(card, outlook) for name, one in CARD.items()}
        bandwidth = rated_bandwidth(card) * rate["dram_share"] / rate["clock"]
        part = native.Slice(
            cores=sample.cores,
            engines_per_core=card.engines_per_core,
            resident_groups=resident,
            l1_size=rate["l1_size"] - resident * local_allocation(card, binary.local_bytes),
            l2_size=rate["l2_size"],
            dram_bytes=bandwidth * sample.stands_for / groups,
            own_shares=sample.own_shares,
            steady=sample.instructions is not None,
        )
        timing = native.replay(binary.program, sample.trace, core_rates(card, outlook), part)
        scale = sample.instructions / timing.instructions if sample.instructions else 1
        running = timing.cycles * scale / rate["clock"]
        binds = _binds(timing) if running > rate["launch_gap"] else "launch gaps"
        outcomes.append(Outcome(running + rate["launch_gap"], binds, timing.busy, timing.waits))
    if profile:
        profile(counts, timing)
    return Estimate(
        binary.name,
        outcomes[0],
        outcomes[1],
        work_groups=groups,
        traced_groups=sample.groups,
        resident_threads=resident * launch.threads,
        waves=groups / (resident * card.card.cores),
        loop_pass=tallies(binary, counts)[1],
    ), counts.stored_to


def by_arithmetic(name: str, card: SimulatedCard, size: int, operations: float = 0) -> Estimate:
    """Returns a roofline estimate for a kernel of torch's own, which is not simulated.

    It moves `size` bytes at the speed of DRAM, unless its `operations` take oneDNN longer.
    """
    outcomes = []
    for outlook in OUTLOOKS:
        rate = {key: one.of(card, outlook) for key, one in CARD.items()}
        times = {
            "DRAM": size / (rated_bandwidth(card) * rate["dram_share"]),
            "XMX, in oneDNN": operations / (peak_operations(card) * rate["library_share"]),
        }
        binds, running = max(times.items(), key=lambda item: item[1])
        binds = binds if running > rate["launch_gap"] else "launch gaps"
        outcomes.append(Outcome(running + rate["launch_gap"], binds))
    return Estimate(name, outcomes[0], outcomes[1])
