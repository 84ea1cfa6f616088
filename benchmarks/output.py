"""Where the benchmarks write their results."""

import argparse
import json
from pathlib import Path


def add_output_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"))


def write_json(path: Path, result: object) -> None:
    """Writes `result` as indented JSON, and creates the directory if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result, indent=2))
