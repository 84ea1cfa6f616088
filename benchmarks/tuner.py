"""Measures the tuner on an int4 engine with random weights: python -m benchmarks.tuner

The short form runs on the shipped planners, as at a first start. The full form runs on plain
planners that know nothing of the card. Each problem is then timed anew under both planners, with
and without their choices, and so is the whole engine.
"""

import argparse
import contextlib
import copy
import json
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import shapes, workloads
from benchmarks.devices import choose_device, inspect_models_in_this_process
from benchmarks.output import add_output_argument, write_json
from vllm_arc.device import current_device, use_device
from vllm_arc.device.base import Device
from vllm_arc.ops import attention_geometry, gemm_geometry
from vllm_arc.ops.choices import Problem
from vllm_arc.ops.launch_geometry import ceil_div
from vllm_arc.tuning import tables, timing
from vllm_arc.tuning import workloads as tuning_workloads

MODELS = {"8b": shapes.LLAMA_8B, "27b": shapes.QWEN_27B, "35b-a3b": shapes.QWEN_35B_A3B}
_STREAMS, _PROMPTS = (1, 8, 32), (128, 512)
_ROUNDS, _ENGINE_ROUNDS = 7, 2

Setting = Callable[[], contextlib.AbstractContextManager[object]]


@contextlib.contextmanager
def plain_planners(device: Device) -> Iterator[None]:
    """Plans on `device` with four splits in a GEMV, none in the tiled GEMM and a work-group a core
    in decode attention."""

    def four_splits(planner: Any) -> Any:
        def plan(card: Any, constants: Any, *sizes: Any) -> Any:
            grid, gated = planner(card, constants, *sizes), sizes[-1]
            return gemm_geometry.with_splits(card, constants, grid, 4, gated)

        return plan

    def unsplit(card: Any, constants: Any, columns: int, rows: int, n: int, k: int) -> Any:
        blocks = ceil_div(rows, constants["rows"])
        grid = gemm_geometry.tiled_grid(card, constants, columns, rows, n, k, blocks, 1)
        return grid._replace(cost=-constants["rows"])  # the tallest tiling is always taken

    def one_wave(card: Any, constants: Any, units: int, keys: int, chosen: int = 0) -> Any:
        return decode_splits(card, constants, units, keys, chosen or ceil_div(card.cores, units))

    before, decode_splits = current_device(), attention_geometry.decode_splits
    gemvs = ("dense_gemv", "quantized_gemv", "expert_gemv")
    patches = {name: four_splits(getattr(gemm_geometry, name)) for name in gemvs}
    use_device(device)
    try:
        with (
            mock.patch.multiple(gemm_geometry, tiled_gemm=unsplit, **patches),
            mock.patch.object(attention_geometry, "decode_splits", one_wave),
        ):
            yield
    finally:
        use_device(before)


def plain_device() -> Device:
    """Returns a copy of the device, which has launch plans of its own. It takes the GEMVs up to 32
    rows, and torch's matrix product above 128."""
    device = copy.copy(current_device())
    if device.manifest.tiled_rows:
        device.manifest = replace(device.manifest, tiled_rows=range(33, 129), skinny_rows=128)
    return device


def start(config: Mapping[str, Any], directory: Path, **options: Any) -> Any:
    os.environ.update(VLLM_ARC_TUNE="off", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import EngineArgs, LLMEngine

    inspect_models_in_this_process()
    (directory / "config.json").write_text(json.dumps(config))
    settings = {
        "load_format": "dummy",
        "dtype": "bfloat16",
        "quantization": "sym_int4",
        "skip_tokenizer_init": True,
        "max_model_len": 8192,
        "max_num_seqs": 64,
        "max_num_batched_tokens": 2048,
        "kv_cache_memory_bytes": 2 << 30,
        "enable_prefix_caching": False,
        "disable_log_stats": True,
    }
    return LLMEngine.from_engine_args(EngineArgs(str(directory), **settings | options))


def tune(runner: Any, form: str) -> Any:
    """Tunes the current device from an empty cache, and returns its TunedPlans."""
    from vllm_arc.selftest import verdicts
    from vllm_arc.worker.required_kernels import required_kernels
    from vllm_arc.worker.tuned_plans import TunedPlans

    passed = verdicts.load().values()
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, VLLM_ARC_TUNE=form, VLLM_CACHE_ROOT=cache),
    ):
        verdicts.store(passed)
        plans = TunedPlans(runner, required_kernels(runner.kernel_report, runner.vllm_config))
        plans.prepare()
    print(f"{form} form: {len(plans.entries)} problems in {plans.seconds:.1f} s", flush=True)
    if plans.problem:
        print(f"It stopped because {plans.problem}.")
    return plans


def _time_problem(problem: Problem, calls: Any, settings: Mapping[str, Setting]) -> Iterator[Any]:
    """Yields the microseconds under each setting, for each of the problem's workloads."""
    cases, flush = tuning_workloads.workloads(problem, calls), timing.cache_flusher()
    with current_device().capturing() as new_graph:
        for replays in [timing.Replays(case, new_graph, flush) for case in cases]:
            timers = []
            for setting in settings.values():
                with setting():
                    timers.append(replays.capture())
            medians = map(statistics.median, timing.interleaved(timers, _ROUNDS))
            yield {name: 1e6 * seconds for name, seconds in zip(settings, medians, strict=True)}


@torch.inference_mode()
def time_problems(runner: Any, settings: Mapping[str, Setting]) -> dict[Problem, list[Any]]:
    from vllm_arc.worker import tuned_plans

    found: dict[Problem, list[Any]] = {}
    for step in tuned_plans.steps_of(runner):
        for problem, calls in tuned_plans.record_step(runner, step).items():
            if problem not in found:
                found[problem] = list(_time_problem(problem, calls, settings))
                if current_device().is_gpu:
                    torch.accelerator.empty_cache()  # a capture cannot free earlier graphs' memory
    return found


def _drop_graphs(runner: Any) -> None:
    runner.cudagraph_manager = type(runner.cudagraph_manager)()


def time_engine(engine: Any, runner: Any) -> dict[str, float]:
    """Captures graphs with the current plans, and returns the milliseconds of some steps."""
    compilation = runner.vllm_config.compilation_config
    compilation.decode_cudagraph_capture_request_sizes = list(_STREAMS)
    compilation.prefill_cudagraph_capture_token_sizes = list(_PROMPTS)
    _drop_graphs(runner)
    runner.capture_graphs()
    found = {}
    for streams in _STREAMS:
        with workloads.decoding(engine, streams, 256, workloads.SAMPLING["greedy"]):
            found[f"{streams} streams"] = 1e3 * workloads.step_seconds(engine, streams, 16)
    for tokens in _PROMPTS:
        found[f"prompt of {tokens}"] = 1e3 * workloads.first_token_seconds(engine, tokens)
    return found


def _compare(times: Mapping[Problem, list[Any]], ours: str, theirs: str) -> str:
    mean = statistics.geometric_mean
    ratios = {key: mean(one[ours] / one[theirs] for one in times[key]) for key in times}
    worst = max(ratios, key=ratios.__getitem__)
    return (
        f"{ours} over {theirs}: mean {mean(ratios.values()):.3f}, above 1.05 in "
        f"{sum(ratio > 1.05 for ratio in ratios.values())} of {len(ratios)} problems, worst "
        f"{ratios[worst]:.3f} ({worst.op} {worst.sizes}, {worst.rows} rows)"
    )


def measure(engine: Any) -> dict[str, Any]:
    (runner,) = engine.collective_rpc(lambda worker: worker.model_runner)
    _drop_graphs(runner)  # a replay would hide its problems from the tuner
    shipped, plain = current_device(), plain_device()
    short = tune(runner, "short")
    with plain_planners(plain):
        full = tune(runner, "full")

    def setting(device: Device, chosen: Mapping[Any, Any]) -> Setting:
        @contextlib.contextmanager
        def enter() -> Iterator[None]:
            device.choices = chosen
            with plain_planners(device) if device is plain else contextlib.nullcontext():
                yield

        return enter

    settings = {
        "shipped": setting(shipped, {}),
        "shipped, tuned": setting(shipped, shipped.choices),
        "plain": setting(plain, {}),
        "plain, tuned": setting(plain, plain.choices),
    }
    times = time_problems(runner, settings)
    for pair in (
        ("shipped, tuned", "shipped"),
        ("plain", "shipped"),
        ("plain, tuned", "shipped"),
        ("plain, tuned", "plain"),
    ):
        print(_compare(times, *pair), flush=True)
    engines: dict[str, dict[str, float]] = {name: {} for name in settings}
    for name in [*settings] * _ENGINE_ROUNDS:
        with settings[name]():
            for step, ms in time_engine(engine, runner).items():
                engines[name][step] = min(ms, engines[name].get(step, ms))
    for name, best in engines.items():
        steps = ", ".join(f"{step} {ms:.2f}" for step, ms in best.items())
        print(f"{name}, ms: {steps}", flush=True)
    return {
        "device": shipped.card.name,
        "seconds": {"short": short.seconds, "full": full.seconds},
        "engine_ms": engines,
        "problems": [{**problem._asdict(), "us": us} for problem, us in times.items()],
        "shipped_changes": tables.changes(short.entries.values()),
        "plain_changes": tables.changes(full.entries.values()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="8b")
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a small card")
    add_output_argument(parser)
    arguments = parser.parse_args()
    choose_device(build=True)
    config = MODELS[arguments.model]
    config = config | {"num_hidden_layers": arguments.layers or config["num_hidden_layers"]}
    with tempfile.TemporaryDirectory() as directory:
        result = measure(start(config, Path(directory)))
    write_json(arguments.output / f"tuner-{arguments.model}.json", result)


if __name__ == "__main__":
    main()
