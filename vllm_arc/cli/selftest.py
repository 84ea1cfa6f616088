"""Runs every kernel family against its reference on this device, and prints a table for a bug
report. Serving takes note of the results. The exit status is 1 if a check fails."""

import argparse
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm_arc.selftest.checks import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="only what a first start checks")
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), help="default: both")
    parser.add_argument(
        "--card",
        type=int,
        metavar="N",
        help="among the visible cards (default: the one that serves)",
    )


def _table(results: Sequence["Result"]) -> str:
    """Returns a Markdown table, with a row for each family's passes and one for each failure."""
    lines = ["| Family | Check | Error / tolerance | Result |", "|---|---|--:|---|"]
    for family in dict.fromkeys(result.family for result in results):
        own = [result for result in results if result.family == family]
        if errors := [result.error or 0.0 for result in own if not result.problem]:
            lines.append(f"| {family} | {len(errors)} of {len(own)} | {max(errors):.2f} | ok |")
        for result in (result for result in own if result.problem):
            error = "" if result.error is None else f"{result.error:.2f}"
            lines.append(f"| {family} | {result.name} | {error} | FAILED: {result.problem} |")
    return "\n".join(lines)


def run(arguments: argparse.Namespace) -> int:
    import torch
    from tqdm import tqdm

    from vllm_arc.device import current_device
    from vllm_arc.selftest import checks, verdicts

    device = current_device()
    device.select(device.in_order_of_preference()[0] if arguments.card is None else arguments.card)
    dtypes = (getattr(torch, arguments.dtype),) if arguments.dtype else checks.DTYPES
    chosen = [check for check in checks.checks(dtypes) if check.quick or not arguments.quick]
    results = [checks.run(check) for check in tqdm(chosen, "Checking", disable=None, leave=False)]
    verdicts.store(results)
    identity, failed = verdicts.identity(), sum(bool(result.problem) for result in results)
    if arguments.json:
        print(
            json.dumps(
                {**identity, "passed": not failed, "checks": list(map(vars, results))}, indent=2
            )
        )
    else:
        print(
            *(f"- {name}: {value}" for name, value in identity.items()),
            "",
            _table(results),
            "",
            sep="\n",
        )
        print(
            f"{failed} of {len(results)} checks FAILED."
            if failed
            else f"All {len(results)} checks passed."
        )
    return 1 if failed else 0
