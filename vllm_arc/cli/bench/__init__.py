"""Measures a model's first-token and next-token latency, its tokens a second, its peak memory and
its share of the memory's bandwidth. Options after `--` go to the engine, as for `vllm serve`. The
exit status is 1 if the model cannot be served, and 2 if an option is wrong."""

import argparse
import csv
import json
import re
import sys
from collections.abc import Mapping, Sequence

from vllm_arc.cli.arguments import writable_file
from vllm_arc.cli.output import output_to_stderr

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face name or a directory")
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
        "--csv", type=writable_file, metavar="FILE", help="also write the table there"
    )
    parser.epilog = (
        "example: vllm-arc bench Qwen/Qwen3-8B --csv qwen.csv -- --quantization sym_int4"
    )
    parser.set_defaults(takes_options=True)


def _table(rows: Sequence[Mapping[str, float]]) -> str:
    cells = [list(_HEADINGS.values()), *([f"{row[key]:g}" for key in _HEADINGS] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in cells)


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
            )
    except (ValueError, OSError) as error:
        print(f"vllm-arc: {error}", file=sys.stderr)
        return 1
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        print(f"{result['model']} on {result['card']}, with {result['bandwidth']}")
        print(_table(result["rows"]))
    if arguments.csv:
        with arguments.csv.open("w", newline="") as file:
            writer = csv.DictWriter(file, ["model", "card", *_HEADINGS])
            writer.writeheader()
            writer.writerows(
                {"model": result["model"], "card": result["card"], **row} for row in result["rows"]
            )
    return 0
