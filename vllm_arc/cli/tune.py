"""Times the kernels' tilings, split counts and the row counts at which another GEMM takes over, on
this card and for a model's own shapes, and stores the fastest for serving. Give the engine's
options after `--`, as they will be given to `vllm serve`. An interrupted run goes on where it
stopped. The exit status is 1 if the model cannot be tuned, and 2 if an option is wrong."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from vllm_arc import envs
from vllm_arc.cli.arguments import engine_options
from vllm_arc.cli.output import in_columns, output_to_stderr


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face name or a directory")
    parser.add_argument("--again", action="store_true", help="also time what is tuned already")
    parser.epilog = "example: vllm-arc tune Qwen/Qwen3-8B -- --quantization sym_int4"
    parser.set_defaults(takes_options=True)


def _check_cache() -> None:
    directory = envs.cache_directory() / "tuning"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OSError(
            f"The results could not be kept ({error}). Set VLLM_CACHE_ROOT to a writable directory."
        ) from None


def _tune(model: str, options: Sequence[str], again: bool) -> list[dict[str, Any]]:
    """Starts an engine that tunes itself in full, and returns each rank's results."""
    from vllm_arc.device import current_device

    current_device()  # says at once if there is no card
    os.environ["VLLM_ARC_TUNE"] = "again" if again else "full"
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLMEngine
    from vllm.usage.usage_lib import UsageContext

    settings = engine_options("tune", model, options)
    if settings.data_parallel_size > 1:
        raise ValueError(
            "Data parallel ranks start only in a server. Leave out --data-parallel-size for a "
            "dense model, or run `VLLM_ARC_TUNE=full vllm serve` once with these options."
        )
    # The default batch sizes, and so the problems, are then those of `vllm serve`.
    config = settings.create_engine_config(UsageContext.OPENAI_API_SERVER)
    engine = LLMEngine.from_vllm_config(config, disable_log_stats=True)
    try:
        return engine.collective_rpc("tuning_results")
    finally:
        engine.engine_core.shutdown()


def _table(rows: Sequence[Mapping[str, str | float]]) -> str:
    cells = [list(rows[0]), *([str(value) for value in row.values()] for row in rows)]
    return in_columns(cells, ["<" if isinstance(value, str) else ">" for value in rows[0].values()])


def run(arguments: argparse.Namespace) -> int:
    try:
        _check_cache()
        with output_to_stderr():
            ranks = _tune(arguments.model, arguments.options, arguments.again)
    except (ValueError, OSError) as error:
        print(f"vllm-arc: {error}", file=sys.stderr)
        return 1
    if arguments.json:
        print(json.dumps({"model": arguments.model, "ranks": ranks}, indent=2))
    for rank, result in enumerate(() if arguments.json else ranks):
        where = f"rank {rank}, " * (len(ranks) > 1) + result["card"]
        print(f"{arguments.model} on {where}, tuned in {result['seconds']:.0f} s\n")
        for rows in filter(None, (result["changes"], result["ops"], result["steps"])):
            print(_table(rows), end="\n\n")
        print(f"Serving takes these plans from {result['file']}")
    if problem := ranks[0]["problem"]:
        print(f"vllm-arc: Tuning has stopped early: {problem}.", file=sys.stderr)
    return 1 if problem else 0
