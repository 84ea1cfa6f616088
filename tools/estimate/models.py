"""Estimates for whole models, from the launches of a real engine's steps.

The engine has two periods of the model's layers, with weights that are never read. The launches
that repeat from one period to the next count once for each period of the whole model.
"""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.shapes import LLAMA_8B, QWEN_27B, QWEN_35B_A3B
from tools.estimate.device import EstimatingDevice, TorchKernels, randomize
from tools.estimate.launches import Estimate, seconds
from tools.estimate.rates import Range
from tools.simulator.engine import engine
from vllm_arc.ops import quantize
from vllm_arc.ops.weight_formats import INT8, QuantizedWeight

_CACHE = Path(__file__).resolve().parents[2] / "build" / "estimate-cache"
PROMPTS = (512, 2048)  # decode follows the first
# An A770 is sold with 8 GiB too.
_MEMORY = {"a770": 16 << 30, "b580": 12 << 30, "b70": 32 << 30}


@dataclass(frozen=True)
class Model:
    """A model's Transformers config, and the number of layers after which their kinds repeat."""

    config: dict[str, Any]
    period: int  # in layers


MODELS = {
    "Llama-3.1-8B": Model(LLAMA_8B, period=1),
    "Qwen3.5-27B": Model(QWEN_27B, period=4),
    "Qwen3.5-35B-A3B": Model(QWEN_35B_A3B, period=4),
}

# Tokens a second that others have measured on real cards, for the nearest model that has a figure.
PUBLISHED = {
    ("Llama-3.1-8B", "a770"): (
        "decode 55 (llama.cpp SYCL, Llama-2-7B Q4_0; its docs/backend/SYCL.md)",
        "decode 29.9, prefill 1,712 (the same without reordering; llama.cpp pull request 13536)",
    ),
    ("Llama-3.1-8B", "b580"): (
        "decode 65.1, prefill 2,164 (llama.cpp SYCL, Llama 7B Q4_0; llama.cpp pull request 13885)",
        "decode 66.5, prefill 2,336 (ipex-llm, a 7B Qwen in Q4_K_M; ipex-llm issue 12991)",
    ),
    ("Llama-3.1-8B", "b70"): (
        "decode 82.6, prefill 2,452 (llama.cpp SYCL, Q4_K_M; PMZFX/intel-arc-pro-b70-benchmarks)",
    ),
    ("Qwen3.5-27B", "a770"): (
        "decode 20, prefill 710 (patched llama.cpp, a 27B in Q3_K_S; ef777/a770-qwen-xe1)",
    ),
    ("Qwen3.5-27B", "b70"): (
        "decode 31.0, prefill 1,610 (vLLM, int4 Qwen3.8-27B; urakozz/intel-arc-inference-server)",
        "decode 33, prefill 1,813 (a 27B in int4; SergiioB/intel-arc-pro-b70-inference-cookbook)",
    ),
    ("Qwen3.5-35B-A3B", "b70"): (
        "decode 97, prefill 7,576 (int4; SergiioB/intel-arc-pro-b70-inference-cookbook)",
    ),
}


@dataclass(frozen=True)
class Step:
    """The estimate for one prefill or decode step of a whole model."""

    tokens_per_second: Range
    launches: int
    seconds_by_kernel: dict[str, Range]  # the longest first


@dataclass(frozen=True)
class ModelEstimate:
    model: str
    card: str
    weight_bytes: int
    fits: bool  # if not, the estimate is of a card with more memory
    steps: dict[str, Step]
    published: tuple[str, ...]


def with_all_layers(launches: list[Estimate], periods: int) -> list[Estimate]:
    """Extends the launches of two periods of layers to those of `periods` periods.

    A period is taken to be the longest run of launches that occurs twice in a row.
    """
    keys = [(launch.kernel, launch.work_groups) for launch in launches]
    for length in range(len(keys) // 2, 0, -1):
        for start in range(len(keys) - 2 * length + 1):
            second, end = start + length, start + 2 * length
            # Two periods are most of any step; a shorter run is some other repetition.
            if keys[start:second] == keys[second:end] and 4 * length > len(keys):
                return launches[:second] + launches[second:end] * (periods - 1) + launches[end:]
    raise ValueError(f"The layers' launches do not repeat: {keys}")


def _step(launches: list[Estimate], tokens: int) -> Step:
    names = Counter(launch.kernel for launch in launches)
    times = {name: seconds([one for one in launches if one.kernel == name]) for name in names}
    longest_first = dict(sorted(times.items(), key=lambda item: -item[1].pessimistic))
    return Step(Range(*(tokens / one for one in seconds(launches))), len(launches), longest_first)


@contextlib.contextmanager
def unread_weights() -> Iterator[None]:
    """Leaves dummy weights unfilled, since drawing billions of random values would take minutes.

    Only the routers' weights could matter, and the results of their GEMMs are random anyway.
    """

    randn = torch.randn

    def zeros(*shape: Any, **options: Any) -> torch.Tensor:
        if "generator" in options or "device" not in options:  # a trial, not a dummy weight
            return randn(*shape, **options)
        return torch.zeros(*shape, **options)

    def quantized(weight: torch.Tensor) -> QuantizedWeight:
        result = quantize.sym_int4(weight)  # whose launch does nothing
        result.scales.fill_(0.01)
        return result

    def int8(weight: torch.Tensor) -> QuantizedWeight:
        return replace(quantized(weight), format=INT8)

    with (
        mock.patch("torch.randn", zeros),
        mock.patch.object(torch.Tensor, "uniform_", lambda tensor, *_, **__: tensor),
        mock.patch.dict(quantize.SCHEMES, sym_int4=quantized, sym_int8=int8),
    ):
        yield


def _save_config(model: Model, directory: str, **changes: Any) -> None:
    from transformers import AutoConfig

    AutoConfig.for_model(**model.config | changes, dtype="bfloat16").save_pretrained(directory)


def _weight_bytes(model: Model) -> int:
    from vllm import EngineArgs

    from vllm_arc.config.memory_footprint import footprint

    with tempfile.TemporaryDirectory() as directory:
        _save_config(model, directory)
        settings = EngineArgs(
            directory, quantization="sym_int4", skip_tokenizer_init=True, max_model_len=max(PROMPTS)
        )
        needs = footprint(settings.create_engine_config())
    assert needs
    return needs.weight_bytes


@contextlib.contextmanager
def _two_periods(model: Model) -> Iterator[Any]:
    """Starts an engine on two periods of the model's layers, with dummy sym_int4 weights."""
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        _save_config(model, directory, num_hidden_layers=2 * model.period)
        started = engine(
            directory,
            load_format="dummy",
            quantization="sym_int4",
            skip_tokenizer_init=True,
            max_model_len=2 * max(PROMPTS),
            max_num_batched_tokens=max(PROMPTS),
            max_num_seqs=1,
            kv_cache_memory_bytes=256 << 20,
            enable_prefix_caching=False,
            async_scheduling=False,
            # A graph would replay the same launches, and check them first.
            compilation_config={"cudagraph_mode": "NONE"},
        )
        # Launches do nothing while the engine starts, so the self-test could not pass.
        os.environ.update(VLLM_ARC_SELFTEST="off", VLLM_CACHE_ROOT=str(_CACHE))
        with unread_weights():
            llm = stack.enter_context(started)
        yield llm.llm_engine


def _steps(device: EstimatingDevice, llm_engine: Any, periods: int) -> Iterator[tuple[str, Step]]:
    from vllm import SamplingParams

    (runner,) = llm_engine.collective_rpc(lambda worker: worker.model_runner)
    if problem := runner.fusion_report.problem:
        raise RuntimeError(f"The model runs unfused here, which it would not on a card: {problem}")
    if left := [name for name in runner.kernel_report.on_torch if "Embedding" not in name]:
        raise RuntimeError(
            f"These are left to torch here, which they would not be on a card: {left}"
        )
    for cache in runner.kv_caches:
        if torch.is_tensor(cache) and cache.is_floating_point():
            randomize(cache)
    # The host's tensors are CPU tensors too, so only the model's own torch operations are counted.
    kernels = TorchKernels(device)
    runner.model.register_forward_pre_hook(lambda *_: kernels.__enter__() and None)
    runner.model.register_forward_hook(lambda *_: kernels.__exit__(None, None, None))

    for length in PROMPTS:
        phases = {f"prefill {length}": length}
        if length == PROMPTS[0]:
            phases[f"decode at {length}"] = 1
        settings = SamplingParams(
            temperature=0, max_tokens=len(phases), ignore_eos=True, detokenize=False
        )
        prompt = {"type": "token", "prompt_token_ids": list(range(length))}
        llm_engine.add_request(str(length), prompt, settings)
        for phase, tokens in phases.items():
            with device.estimating() as launches:
                llm_engine.step()
            yield phase, _step(with_all_layers(launches, periods), tokens)


def estimate_model(device: EstimatingDevice, name: str) -> ModelEstimate:
    """Estimates a model's steps. It sets vLLM's environment, so it needs a process of its own."""
    model, card = MODELS[name], device.simulated.name
    with _two_periods(model) as llm_engine:
        steps = dict(_steps(device, llm_engine, model.config["num_hidden_layers"] // model.period))
    size = _weight_bytes(model)
    return ModelEstimate(
        name, card, size, size < _MEMORY[card], steps, PUBLISHED.get((name, card), ())
    )
