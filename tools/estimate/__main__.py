"""Estimates the time of the benchmark cases and of whole models on Arc cards, from their machine
code and a cycle model. With none of --cases, --counts, --models, --gemms and --check, it does
the first three."""

import argparse
import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tools.estimate import (
    benchmark_cases,
    calibration,
    counts,
    gemm_sweep,
    measured_rates,
    models,
    rates,
    report,
)
from tools.estimate.device import EstimatingDevice, run_on
from tools.estimate.rates import Range
from tools.simulator.cards import CARDS

_PROCESSES = 2  # each may hold a model's engine, of several GiB


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None
    return text


def _measured(text: str) -> tuple[str, dict[str, float]]:
    try:
        return measured_rates.read(Path(text))
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make estimate", description=__doc__)
    some: dict[str, Any] = {"nargs": "?", "const": "", "type": _pattern, "metavar": "PATTERN"}
    parser.add_argument("--cards", nargs="+", choices=CARDS)
    parser.add_argument("--cases", **some, help="the benchmark cases whose names match")
    parser.add_argument("--models", **some, help=f"those that match, of {', '.join(models.MODELS)}")
    parser.add_argument(
        "--gemms", **some, help="int4 GEMMs over their roofline, as in '8B down, 64 rows'"
    )
    parser.add_argument("--counts", action="store_true", help="the exact counts that CI holds")
    parser.add_argument(
        "--record", action="store_true", help="makes today's counts those that CI holds"
    )
    parser.add_argument(
        "--check", action="store_true", help="compares the model with published measurements"
    )
    parser.add_argument(
        "--profile",
        type=Path,
        metavar="DIR",
        help="writes each kernel's assembly there, with its time by line",
    )
    parser.add_argument(
        "--effort",
        type=int,
        choices=(1, 2, 4, 8, 16),
        default=1,
        help="traces that many times more of a large launch",
    )
    parser.add_argument(
        "--rates",
        type=_measured,
        metavar="REPORT",
        help="estimates the card of a `vllm-arc report`, with the rates that were measured on it",
    )
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.rates and (arguments.cards or arguments.record or arguments.check):
        parser.error("--rates decides the card, so it excludes --cards, --record and --check")
    arguments.cards = arguments.rates[:1] if arguments.rates else arguments.cards or list(CARDS)
    if arguments.cases is arguments.models is arguments.gemms is None and not (
        arguments.counts or arguments.record or arguments.check
    ):
        arguments.cases, arguments.models, arguments.counts = "", "", True

    with EstimatingDevice("b580").in_use():
        known = {
            "cases": [case.name for case in benchmark_cases.cases()],
            "models": list(models.MODELS),
            "gemms": gemm_sweep.NAMES,
        }
    for option, names in known.items():
        pattern = getattr(arguments, option)
        chosen = [name for name in names if pattern is not None and re.search(pattern, name)]
        if pattern is not None and not chosen:
            parser.error(f"--{option} {pattern!r} matches none of: {'; '.join(names)}")
        setattr(arguments, option, chosen)
    return arguments


def _plain(value: Any) -> Any:
    """Converts a result to plain JSON values. A Range becomes a dict, to keep its names."""
    if isinstance(value, Range):
        return value._asdict()
    if is_dataclass(value) and not isinstance(value, type):
        return _plain(asdict(value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def main() -> None:
    arguments = _arguments()
    cards, context = list(dict.fromkeys(arguments.cards)), multiprocessing.get_context("spawn")
    counted = counts.RECORDED_CARDS if arguments.record else cards if arguments.counts else ()
    driver = EstimatingDevice("b580").driver  # fetches the compiler before the processes need it
    run = partial(run_on, effort=arguments.effort, profiles=arguments.profile)
    measured = cards[0], measured_rates.derive(*arguments.rates) if arguments.rates else {}
    caveat = report.MEASURED_CAVEAT if arguments.rates else report.CAVEAT
    rates.use_measured(*measured)
    with ProcessPoolExecutor(
        _PROCESSES, context, rates.use_measured, measured, max_tasks_per_child=1
    ) as pool:
        cases = [
            pool.submit(run, card, benchmark_cases.estimate_cases, arguments.cases)
            for card in cards
            if arguments.cases
        ]
        sweeps = [
            pool.submit(run, card, gemm_sweep.estimate_sweep, arguments.gemms)
            for card in cards
            if arguments.gemms
        ]
        steps = [
            pool.submit(run, card, models.estimate_model, name)
            for name in arguments.models
            for card in cards
        ]
        tallies = {card: pool.submit(counts.count_all, card) for card in counted}
        checked = pool.submit(calibration.comparisons) if arguments.check else None
        by_case = zip(*(one.result() for one in cases), strict=True)
        results: dict[str, Any] = {
            "cases": [one for on_each_card in by_case for one in on_each_card],
            "gemms": [point for one in sweeps for point in one.result()],
            "counts": {card: one.result() for card, one in tallies.items()},
            "models": [one.result() for one in steps],
            "calibration": checked.result() if checked else [],
        }
    if arguments.record:
        counts.record(results["counts"], driver)
    if arguments.json:
        used = report.rates(cards) if arguments.rates else report.rates()
        about = {"version": 1, "caveat": caveat, "compiler": driver, "rates": used}
        print(json.dumps(_plain(about | results), indent=1))
        return
    print(caveat)
    for name, result in results.items():
        if result:
            print(*getattr(report, name)(result), sep="\n")


if __name__ == "__main__":
    main()
