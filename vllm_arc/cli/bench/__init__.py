"""Measures a model's first-token and next-token latency, its tokens a second, its peak memory and
its share of the memory's bandwidth. Options after `--` go to the engine, as for `vllm serve`. With
a --speculative-config among them, it also measures the acceptance and the speed of drafts on real
text. The exit status is 1 if the model cannot be served, and 2 if an option is wrong."""

import argparse
import csv
import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from vllm_arc.cli.arguments import writable_file
from vllm_arc.cli.output import in_columns, output_to_stderr

_HEADINGS = {
    "input_tokens": "Input",
    "output_tokens": "Output",
    "batch": "Batch",
    "first_token_ms": "First token, ms",
    "next_token_ms": "Next token, ms",
    "tokens_per_second": "Tokens/s",
    "peak_memory_gib": "Peak memory, GiB",
    "bandwidth_percent": "Bandwidth, %",
}
_DRAFT_HEADINGS = {
    "text": "Text",
    "drafts": "Drafts",
    "tokens_per_second": "Tokens/s",
    "speedup": "Speed-up",
    "tokens_per_step": "Tokens/step",
    "accepted_percent": "Accepted, %",
    "accepted_percent_by_draft": "By draft, %",
}


def _pair(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+)-([0-9]+)", text)
    if not match or int(match[1]) < 1 or int(match[2]) < 2:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not INPUT-OUTPUT, such as 1024-128, with at least 1 and 2 tokens"
        )
    return int(match[1]), int(match[2])


def _count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _temperature(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or float(text) > 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not a temperature from 0 to 2")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face name, a directory or a GGUF file")
    parser.add_argument(
        "--pairs",
        type=_pair,
        nargs="+",
        default=[(32, 32), (1024, 128)],
        metavar="IN-OUT",
        help="tokens of the prompt and of the reply (default: 32-32 1024-128)",
    )
    parser.add_argument("--batch", type=_count, default=1, help="requests at once (default: 1)")
    parser.add_argument(
        "--rounds",
        type=_count,
        default=3,
        help="the median of these is given, after one to warm up (default: 3)",
    )
    parser.add_argument(
        "--drafts",
        type=_count,
        nargs="+",
        default=[],
        metavar="N",
        help="also try these numbers of drafts on real text, each on a new engine",
    )
    parser.add_argument(
        "--temperature", type=_temperature, default=0.0, help="of the real text (default: 0)"
    )
    parser.add_argument(
        "--csv", type=writable_file, metavar="FILE", help="also write the table there"
    )
    parser.epilog = (
        "example: vllm-arc bench Qwen/Qwen3-8B --csv qwen.csv -- --quantization sym_int4"
    )
    parser.set_defaults(takes_options=True)


def _cell(value: str | float | list[float] | None) -> str:
    if isinstance(value, list):
        return " ".join(f"{number:.0f}" for number in value)
    return f"{value:g}" if isinstance(value, int | float) else value or ""


def _table(rows: Sequence[Mapping[str, Any]], headings: Mapping[str, str] = _HEADINGS) -> str:
    cells = [list(headings.values()), *([_cell(row[key]) for key in headings] for row in rows)]
    return in_columns(cells, ">" * len(headings))


def run(arguments: argparse.Namespace) -> int:
    try:
        with output_to_stderr():
            from vllm_arc.cli.bench.engine_timing import measure

            result = measure(
                arguments.model,
                arguments.options,
                arguments.pairs,
                arguments.batch,
                arguments.rounds,
                arguments.drafts,
                arguments.temperature,
            )
    except (ValueError, OSError) as error:
        print(f"vllm-arc: {error}", file=sys.stderr)
        return 1
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        print(f"{result['model']} on {result['card']}, with {result['bandwidth']}")
        print(_table(result["rows"]))
        if result["drafts"]:
            print(f"\nOn real text, at a temperature of {arguments.temperature:g}")
            print(_table(result["drafts"], _DRAFT_HEADINGS))
    if arguments.csv:
        with arguments.csv.open("w", newline="") as file:
            writer = csv.DictWriter(file, ["model", "card", *_HEADINGS])
            writer.writeheader()
            writer.writerows(
                {"model": result["model"], "card": result["card"], **row} for row in result["rows"]
            )
    return 0
