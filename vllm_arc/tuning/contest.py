"""Decides from timers whether any candidate beats the default plan by more than noise."""

import operator
from collections.abc import Callable, Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

from vllm_arc.ops.choices import Choice
from vllm_arc.tuning.timing import Timer, interleaved

_HEAT_ROUNDS, _FINALISTS = 3, 3
_CLEAR_LOSS = 1.05  # in a heat, whose few samples are noisy
_WIN, _TIE = 0.98, 1.01  # in the final, as shares of the default's time


class Result(NamedTuple):
    choice: Choice
    share: float  # of the default's time, as a geometric mean over the workloads


def _heats(
    timer_of: Callable[[int, Choice | None], Timer | None],
    workloads: int,
    entrants: Sequence[Choice],
) -> tuple[list[Choice], dict[Choice | None, list[Timer]]]:
    """Returns the best few candidates, and the timers. One that loses a workload runs no more."""
    timers: dict[Choice | None, list[Timer]] = {choice: [] for choice in (None, *entrants)}
    scores = dict.fromkeys(entrants, 1.0)
    for index in range(workloads):
        running = {one: timer for one in (None, *scores) if (timer := timer_of(index, one))}
        for choice, timer in running.items():
            timers[choice].append(timer)
        times = dict(
            zip(running, map(min, interleaved([*running.values()], _HEAT_ROUNDS)), strict=True)
        )
        scores = {
            choice: score * times[choice] / times[None]
            for choice, score in scores.items()
            if choice in times and times[choice] < _CLEAR_LOSS * times[None]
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
    won = steady and share < _WIN and all(median(one) < _TIE for one in ratios)
    return share if won else None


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
