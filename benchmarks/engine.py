"""One engine of benchmarks.serving, in a process of its own.

It imports and configures at once. It starts when a line arrives on its input, and is measured
when a second one does, so that engines take turns on the device."""

import argparse
import json
import os
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import shapes, workloads
from benchmarks.cases import measure_ceilings
from benchmarks.devices import choose_device, inspect_models_in_this_process
from vllm_arc.device import current_device

PROMPT_TOKENS = 512
_SWEEP_PROMPT_TOKENS = 128
_STEPS, _SWEEP_STEPS = 48, 12
_PROMPTS = (64, 128, 129, 256, 257, 512, 513, 1024, 2048, 8192)
# The sizes of graphs and of kernels end at these numbers of streams, so one more is dearest there.
_EDGES = (1, 2, 4, 8, 16, 24, 32, 40, 48, 64, 96, 128)

_INT4 = {"quantization": "sym_int4"}
_MTP = {**_INT4, "speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
_STOCK = {
    "attention_backend": "TRITON_ATTN",
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "cudagraph_capture_sizes": [1, 32],
    },
}
# Options, and the numbers of streams to measure.
ENGINES: dict[str, tuple[dict[str, Any], tuple[int, ...]]] = {
    "bf16": ({}, (1, 32)),
    "sym_int4": (_INT4, (1, 4, 8, 32)),
    "q4_k_m": ({"load_format": "auto"}, (1, 4, 8, 32)),
    "inductor": (_STOCK, (1, 32)),
    "stock": (_STOCK, (1, 32)),
    "27b": (_INT4, (1, 8)),
    "27b-mtp": (_MTP, (1, 8)),
    "35b-a3b": (_INT4, (1, 8)),
    "35b-a3b-mtp": (_MTP, (1, 8)),
    "deepseek-v2-lite": (_INT4, (1,)),
    "nemotron-30b-a3b": (_INT4, (1, 8)),
    "granite-4-tiny": (_INT4, (1, 8)),
    "bf16-again": ({}, ()),
    "sym_int4-launch-list": (_INT4, (1, 32)),
    "sym_int4-no-graphs": ({**_INT4, "compilation_config": {"cudagraph_mode": "NONE"}}, (1,)),
}
PEERS = ("inductor", "stock")  # the stronger first


@dataclass(frozen=True)
class Plan:
    """An engine's model, and what is measured of it besides greedy decoding."""

    config: dict[str, Any]
    samples: bool = False
    prompts: bool = False
    sweeps_streams: bool = False


_PLANS = {
    "bf16": Plan(shapes.LLAMA_8B, prompts=True),
    "sym_int4": Plan(shapes.LLAMA_8B, samples=True, prompts=True, sweeps_streams=True),
    "q4_k_m": Plan(shapes.LLAMA_8B, prompts=True),
    "27b": Plan(shapes.QWEN_27B, samples=True, prompts=True),
    "35b-a3b": Plan(shapes.QWEN_35B_A3B, samples=True, prompts=True),
    "27b-mtp": Plan(shapes.QWEN_27B, samples=True),
    "35b-a3b-mtp": Plan(shapes.QWEN_35B_A3B, samples=True),
    "deepseek-v2-lite": Plan(shapes.DEEPSEEK_V2_LITE, prompts=True),
    "nemotron-30b-a3b": Plan(shapes.NEMOTRON_30B_A3B, prompts=True),
    "granite-4-tiny": Plan(shapes.GRANITE_4_TINY, prompts=True),
}


def plan_of(name: str) -> Plan:
    return _PLANS.get(name, Plan(shapes.LLAMA_8B))


def _become_a_peer(with_inductor: bool) -> None:
    """Leaves vLLM's own layers in the model, and compiles its forward pass if asked to."""
    from vllm_arc.layers.kernel_report import KernelReport
    from vllm_arc.worker import model_runner

    model_runner.bind_kernels = lambda model, dtype, draft=None: KernelReport()
    capture = model_runner.ArcModelRunner.capture_graphs

    def compile_and_capture(runner: Any) -> None:
        eager = runner.model.forward
        runner.model.forward = torch.compile(eager, dynamic=False)
        capture(runner)
        runner.model.forward = eager  # for prompts, each length of which would compile again

    if with_inductor:
        model_runner.ArcModelRunner.capture_graphs = compile_and_capture  # type: ignore[assignment]


def _roofline_bytes(runner: Any, streams: int, context: int) -> float:
    """Returns the least that a step must read: the weights that one token uses, and the KV cache.
    Recurrent states, and the further experts that several streams choose, are not counted."""
    from vllm.model_executor.layers.attention import Attention

    model = runner.get_model()
    weights = runner.kernel_report.weight_bytes or sum(
        weight.nbytes for name, weight in model.named_parameters() if "embed_tokens" not in name
    )
    layers = [layer for layer in model.modules() if isinstance(layer, Attention)]
    return weights + streams * context * sum(4 * one.num_kv_heads * one.head_size for one in layers)


def _decode(engine: Any, streams: int, sampling: str) -> dict[str, Any]:
    with workloads.decoding(engine, streams, PROMPT_TOKENS, workloads.SAMPLING[sampling]):
        seconds = workloads.step_seconds(engine, streams, _STEPS)
        profile = workloads.profile(engine.step, repeats=4) if current_device().is_gpu else None
    return {"tokens_per_second": streams / seconds, "step_ms": 1e3 * seconds, "profile": profile}


def _sweep_step_ms(engine: Any, streams: int) -> float:
    with workloads.decoding(engine, streams, _SWEEP_PROMPT_TOKENS, workloads.SAMPLING["greedy"]):
        return 1e3 * workloads.step_seconds(engine, streams, _SWEEP_STEPS)


def measure(engine: Any, name: str) -> dict[str, Any]:
    """Returns the engine's results. Sizes that its card has no room for are left out."""
    (runner,) = engine.collective_rpc(lambda worker: worker.model_runner)
    fusion, graphs, plan = runner.fusion_report, runner.cudagraph_manager, plan_of(name)
    cache, ceiling = engine.vllm_config.cache_config, measure_ceilings()["GB/s"]
    longest, room = engine.model_config.max_model_len, cache.num_gpu_blocks * cache.block_size

    def fit(counts: Any, prompt_tokens: int) -> list[int]:
        limit = min(runner.max_num_reqs, room // (prompt_tokens + 256))
        return sorted(count for count in counts if count <= limit)

    streams = {n: _decode(engine, n, "greedy") for n in fit(ENGINES[name][1], PROMPT_TOKENS)}
    for count, row in streams.items():
        least = _roofline_bytes(runner, count, workloads.mean_context(PROMPT_TOKENS, _STEPS))
        row["share_of_roofline"] = least / (ceiling * 1e6 * row["step_ms"])
    prompts = [length for length in _PROMPTS if plan.prompts and length < longest]
    edges = {edge + more for edge in _EDGES for more in (0, 1) if plan.sweeps_streams}
    return {
        "device": current_device().card.name,
        "ceiling_gb_per_second": ceiling,
        "tracing_seconds": fusion.seconds,
        "capture_seconds": graphs.seconds,
        "graphs": graphs.kind,
        "problems": list(filter(None, [fusion.problem, graphs.problem])),
        "streams": streams,
        "sampling": {
            mode: _decode(engine, 1, mode)
            for mode in workloads.SAMPLING
            if plan.samples and mode != "greedy"
        },
        "chat_streams": {n: _decode(engine, n, "chat") for n in streams if plan.samples and n == 8},
        "first_token_ms": {n: 1e3 * workloads.first_token_seconds(engine, n) for n in prompts},
        "prompt_profiles": {
            n: workloads.profile(partial(workloads.answer_one_prompt, engine, n), repeats=1)
            for n in prompts
            if n in (256, 8192) and current_device().is_gpu
        },
        "step_ms_by_streams": {
            n: _sweep_step_ms(engine, n) for n in fit(edges, _SWEEP_PROMPT_TOKENS)
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=ENGINES)
    parser.add_argument("model")
    parser.add_argument("result", type=Path)
    parser.add_argument("--kv-cache-gib", type=int, help="by default, all the memory that is left")
    arguments = parser.parse_args()
    name, plan = arguments.name, plan_of(arguments.name)
    if name.endswith("launch-list"):
        os.environ["VLLM_ARC_GRAPHS"] = "list"
    choose_device(build=False)
    inspect_models_in_this_process()
    from vllm import EngineArgs, LLMEngine

    if name in PEERS:
        _become_a_peer(with_inductor=name == "inductor")
    model = arguments.model
    if name == "q4_k_m":
        from benchmarks.gguf_model import write_q4_k_m

        model = arguments.result.with_suffix(".gguf")
        write_q4_k_m(json.loads(Path(arguments.model, "config.json").read_text()), model)
    settings = EngineArgs(
        str(model),
        dtype="bfloat16",
        skip_tokenizer_init=True,
        max_model_len=_PROMPTS[-1] + 256 if plan.prompts else 1024,
        max_num_seqs=_EDGES[-1] + 8 if plan.sweeps_streams else 32,
        max_num_batched_tokens=2048,
        block_size=64,
        kv_cache_memory_bytes=arguments.kv_cache_gib and arguments.kv_cache_gib << 30,
        enable_prefix_caching=False,
        disable_log_stats=True,
        **{"load_format": "dummy", **ENGINES[name][0]},
    )
    settings.create_model_config()
    sys.stdin.readline()
    try:
        engine = LLMEngine.from_engine_args(settings)
    except ValueError as error:
        if "does not fit on" not in str(error):
            raise
        arguments.result.write_text(json.dumps({"skipped": str(error)}))
        return
    arguments.result.with_suffix(".started").touch()
    sys.stdin.readline()
    arguments.result.write_text(json.dumps(measure(engine, name)))
    engine.engine_core.shutdown()


if __name__ == "__main__":
    main()
