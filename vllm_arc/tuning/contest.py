"""Decides from timers whether any candidate beats the default plan by more than noise."""

import operator
from collections.abc import Callable, Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

from vllm_arc.ops.choices import Choice
from vllm_arc.tuning.timing import Timer, interleaved

_HEAT_ROUNDS, _FINALISTS = 3, 3
_WIN, _TIE, _WORST_TIE = 0.98, 1.01, 1.1  # as shares of the default's time
_HEAT_NOISE = 0.04  # a heat has few samples


class Result(NamedTuple):
    choice: Choice
    share: float  # of the default's time, as a geometric mean over the workloads


def _tie(seconds: float, longest: float) -> float:
    """Returns the share of the default's `seconds` up to which a plan has not lost a workload.

    The margin is a part of the `longest` workload's time. Otherwise half a microsecond at a short
    context would outweigh twenty at a long one.
    """
    return min(1 + (_TIE - 1) * longest / seconds, _WORST_TIE)


def _heats(
    timer_of: Callable[[int, Choice | None], Timer | None],
    workloads: int,
    entrants: Sequence[Choice],
) -> tuple[list[Choice], dict[Choice | None, list[Timer]]]:
    """Returns the best few candidates, and the timers. One that loses a workload runs no more."""
    timers: dict[Choice | None, list[Timer]] = {choice: [] for choice in (None, *entrants)}
    scores, longest = dict.fromkeys(entrants, 1.0), 0.0
    for index in range(workloads):
        running = {one: timer for one in (None, *scores) if (timer := timer_of(index, one))}
        for choice, timer in running.items():
            timers[choice].append(timer)
        times = dict(
            zip(running, map(min, interleaved([*running.values()], _HEAT_ROUNDS)), strict=True)
        )
        longest = max(longest, times[None])
        limit = times[None] * (_tie(times[None], longest) + _HEAT_NOISE)
        scores = {
            choice: score * times[choice] / times[None]
            for choice, score in scores.items()
            if choice in times and times[choice] < limit
        }
    best = sorted(scores, key=scores.__getitem__)[:_FINALISTS]
    return [choice for choice in best if scores[choice] < 1], timers


def _share_if_won(own: Sequence[list[float]], default: Sequence[list[float]]) -> float | None:
    """Judges a finalist by its samples and the default's, which are [workloads][rounds].

    It must lose no workload, gain on average, and gain in all rounds but one in seven. Its best
    samples must win too: another program only ever adds time, so those are the least disturbed.
    """
    pairs = list(zip(own, default, strict=True))
    ratios = [list(map(operator.truediv, *pair)) for pair in pairs]
    rounds = sorted(map(geometric_mean, zip(*ratios, strict=True)))
    share = max(median(rounds), geometric_mean(min(ours) / min(theirs) for ours, theirs in pairs))
    steady = rounds[-1 - len(rounds) // 7] < 1 / _TIE
    seconds = list(map(median, default))
    ties = (_tie(one, max(seconds)) for one in seconds)
    loses = any(median(one) >= tie for one, tie in zip(ratios, ties, strict=True))
    return share if steady and share < _WIN and not loses else None


def contest(
    timer_of: Callable[[int, Choice | None], Timer | None],
    workloads: int,
    entrants: Sequence[Choice],
    rounds: int,
) -> tuple[float, list[Result]]:
    """Returns the default's seconds, as a geometric mean, and those that beat it, the best first.

    `timer_of(workload, choice)` gives None for a candidate that cannot run. The final takes new
    samples, because the best of many in the heats owes some of its time to luck.
    """
    finalists, timers = _heats(timer_of, workloads, entrants)
    order = [None, *finalists]
    flat = [timer for choice in order for timer in timers[choice]]
    samples = interleaved(flat, rounds if finalists else 1)
    default, winners = samples[:workloads], []
    for place, choice in enumerate(finalists, 1):
        own = samples[place * workloads : (place + 1) * workloads]
        if share := _share_if_won(own, default):
            winners.append(Result(choice, share))
    return geometric_mean(map(median, default)), sorted(winners, key=lambda one: one.share)
