"""The tuner's verdicts on made-up timers."""

import itertools
import random

import pytest

from vllm_arc.ops.choices import Choice, bucket
from vllm_arc.tuning.contest import contest

A, B, C = map(Choice, "abc")


def winners(times, noise=0.0, rounds=15, seed=0, drift=0.0):
    """`times` has each plan's seconds in each workload, or None if it cannot run."""
    generator, samples = random.Random(seed), itertools.count()

    def timer_of(index, choice):
        def timer():
            slowing = 1 + abs(generator.gauss(0, noise)) + drift * next(samples)
            return times[choice][index] * slowing

        return times[choice] and timer

    entrants = [choice for choice in times if choice]
    return [one.choice for one in contest(timer_of, len(times[None]), entrants, rounds)[1]]


def test_the_fastest_wins():
    assert winners({None: [10], A: [9], B: [8], C: [11]}, noise=0.01) == [B, A]


def test_a_gain_within_two_percent_keeps_the_default():
    assert winners({None: [10], A: [9.85]}) == []


def test_a_plan_that_loses_one_workload_is_not_taken():
    assert winners({None: [10, 10], A: [5, 10.3], B: [9, 10], C: [10.3, 5]}) == [B]


def test_a_short_workload_may_lose_a_hundredth_of_the_longest():
    assert winners({None: [90, 14], A: [70, 14.7], B: [60, 15.1]}) == [A]
    assert winners({None: [900, 14], A: [500, 16]}) == []


def test_a_plan_that_cannot_run_is_passed_over():
    assert winners({None: [10], A: None, B: [9]}) == [B]


def test_a_default_that_is_disturbed_in_all_rounds_but_one_stays():
    default = iter([30] * 8 + [10] + [30] * 9)
    timers = {None: lambda: next(default), A: lambda: 11}
    assert contest(lambda _, choice: timers[choice], 1, [A], 15)[1] == []


def test_a_clock_that_speeds_up_favours_nobody():
    assert winners({None: [10], A: [10], B: [10], C: [10]}, drift=-0.004) == []


@pytest.mark.parametrize("rounds", [7, 15])
@pytest.mark.parametrize("noise", [0.01, 0.05, 0.3])
def test_noise_hardly_ever_lets_a_slower_plan_win(noise, rounds):
    times = {None: [1.0]} | {Choice("a", splits): [1 + noise / 2] for splits in range(30)}
    assert sum(bool(winners(times, noise, rounds, seed)) for seed in range(200)) <= 4


def test_buckets_hold_their_rows_and_stay_narrow():
    ends = sorted({bucket(rows) for rows in range(1, 8193)})
    assert ends[:14] == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 40, 48, 56, 64]
    assert all(
        bucket(end) == end and bucket(end + 1) == after for end, after in itertools.pairwise(ends)
    )
    assert all(after <= 1.5 * end for end, after in itertools.pairwise(ends[1:]))
