"""Which of a launch's work-groups are traced, and what part of the card they stand for.

A small launch is traced whole and replayed on the whole card. Of a larger one, an even sample of
the work-groups is replayed on as many cores as it would fill, with their share of the bandwidth.
Where even one core has many waves and too much work, their steady state is timed and scaled up.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tools.estimate.trace_counts import resident_groups
from tools.simulator import native
from tools.simulator.binary import Binary

_TRACED_INSTRUCTIONS = 1_000_000  # a third of a second's work
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_FEW_WAVES = 6  # with no more waves than this, the tail matters too much to be left out
_RUNS = 4  # runs of neighbouring work-groups are traced, to see how much data they share

Tracer = Callable[[Sequence[int]], Any]


@dataclass(frozen=True)
class Sample:
    """A trace of some of a launch's work-groups, and the part of the card that it stands for."""

    trace: Any
    groups: int  # in the trace
    cores: int
    stands_for: int  # the work-groups that those cores get in the whole launch
    own_shares: list[float]  # see Slice in timing.hpp
    # If the trace is only a part of what those cores get, the instructions of all that.
    instructions: float | None


def spread(groups: int, count: int) -> list[int]:
    """Returns `count` work-group indices, one from near the middle of each equal part of the grid.

    Each is up to 32 places off the middle, since the work in a grid repeats with short periods.
    """
    chosen = []
    for i in range(count):
        begin, end = i * groups // count, (i + 1) * groups // count
        offset = ((0.5 + i * _GOLDEN_RATIO) % 1 - 0.5) * min(end - begin, 64)
        chosen.append(int((begin + end) / 2 + offset))
    return chosen


def _instructions(binary: Binary, trace: Any) -> int:
    return sum(native.count(binary.program, trace).executions)


def _instructions_per_group(binary: Binary, groups: int, trace: Tracer) -> float:
    """Returns a rough mean from a few work-groups, since they differ and many may exit at once."""
    executed = tried = 0
    while tried < min(groups, 16) and executed < _TRACED_INSTRUCTIONS / 8:
        group = int((0.25 + tried * _GOLDEN_RATIO) % 1 * groups)
        executed += _instructions(binary, trace([group]))
        tried += 1
    return executed / tried


def _own_shares(sample: Any, scale: float, runs: list[Any]) -> list[float]:
    """Returns, for each tensor, the share of the sample's cache lines that it fetches from DRAM.

    DRAM supplies a line once, however many work-groups read it. Two things bound the lines of a
    tensor that the whole launch touches: its size, and how much neighbours in the grid overlap.
    """
    found, neighbours = native.footprint(sample), [native.footprint(run) for run in runs]
    together = np.sum([one.touched for one in neighbours], axis=0) + 1
    apart = np.sum([one.touched_by_each for one in neighbours], axis=0) + 1
    lines = np.minimum(found.size, scale * np.array(found.touched_by_each) * together / apart)
    return np.minimum(lines / np.maximum(scale * np.array(found.touched), 1), 1).tolist()


def take_sample(binary: Binary, launch: Any, undo: Callable[[], None], effort: int) -> Sample:
    """Traces as many of a launch's work-groups as the budget of instructions allows.

    `undo` takes back the effects of the work-groups that were traced. `effort` multiplies the
    budget.
    """

    def trace(chosen: Sequence[int]) -> Any:
        result = native.trace(binary.program, launch, chosen)
        undo()
        return result

    groups, all_cores = math.prod(launch.grid), binary.card.card.cores
    affordable = effort * _TRACED_INSTRUCTIONS / _instructions_per_group(binary, groups, trace)
    cores = max(min(int(affordable * all_cores / groups), all_cores), 1)
    traced = stands_for = math.ceil(groups * cores / all_cores)
    wave = resident_groups(binary, launch.threads)
    if cores == 1 and stands_for > max(_FEW_WAVES * wave, affordable):
        traced = max(int(affordable), wave, min(int(4 * affordable), 8, stands_for))
    sample, instructions = trace(spread(groups, traced)), None
    if traced < stands_for:
        # Tracing is cheaper than timing, so a larger sample tells how much work there is.
        counted = min(max(int(4 * affordable), traced), groups)
        census = trace(spread(groups, counted)) if counted > traced else sample
        instructions = _instructions(binary, census) / counted * stands_for

    runs = []
    if 2 * _RUNS <= traced < groups:
        length = 2 ** int(math.log2(min(traced / _RUNS, 32)))
        starts = (length * start for start in spread(groups // length, _RUNS))
        runs = [trace(range(start, start + length)) for start in starts]
    shares = _own_shares(sample, groups / traced, runs)
    return Sample(sample, traced, cores, stands_for, shares, instructions)
