"""One engine of benchmarks.serving, in a process of its own. It imports and configures at once,
but starts when a line arrives on its input, so that engines take turns on the device."""

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.cases import measure_ceilings
from benchmarks.devices import choose_device
from vllm_arc.device import current_device

PROMPT_TOKENS = 512
_ROUNDS, _STEPS = 3, 48
_LONGEST = 1024

_STOCK = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
# Options, and the numbers of streams to measure.
ENGINES: dict[str, tuple[dict[str, Any], tuple[int, ...]]] = {
    "bf16": ({}, (1, 32)),
    "sym_int4": ({"quantization": "sym_int4"}, (1, 32)),
    "stock": ({"attention_backend": "TRITON_ATTN", "compilation_config": _STOCK}, (1, 32)),
    "bf16-again": ({}, ()),
    "sym_int4-launch-list": ({"quantization": "sym_int4"}, (1, 32)),
    "sym_int4-no-graphs": (
        {"quantization": "sym_int4", "compilation_config": {"cudagraph_mode": "NONE"}},
        (1,),
    ),
}


def _step_seconds(engine: Any, streams: int) -> tuple[float, int]:
    """Once every stream is decoding; and their mean length meanwhile."""
    from vllm import SamplingParams

    settings = SamplingParams(
        temperature=0, max_tokens=_LONGEST - PROMPT_TOKENS, ignore_eos=True, detokenize=False
    )
    for stream in range(streams):
        prompt = list(range(10 + stream, 10 + stream + PROMPT_TOKENS))
        engine.add_request(
            f"{streams}-{stream}", {"type": "token", "prompt_token_ids": prompt}, settings
        )
    while len(engine.step()) < streams:
        pass
    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        steps = [engine.step() for _ in range(_STEPS)]
        rounds.append((time.perf_counter() - start) * streams / sum(map(len, steps)))
    last = next(filter(None, reversed(steps)))
    generated = statistics.mean(len(output.outputs[0].token_ids) for output in last)
    engine.abort_request([f"{streams}-{stream}" for stream in range(streams)])
    for _ in range(2):  # drains the steps that were scheduled ahead
        engine.step()
    return statistics.median(rounds), int(PROMPT_TOKENS + generated - _ROUNDS * _STEPS / 2)


def _step_bytes(model: Any, quantized: bool, cached_tokens: int) -> float:
    """The least that a step must read: every weight but the embedding, and the KV cache."""
    kv_width = model.num_key_value_heads * model.head_dim
    width = model.num_attention_heads * model.head_dim
    layer = model.hidden_size * (2 * width + 2 * kv_width + 3 * model.intermediate_size)
    layer_bytes = layer * (0.5 + 2 / 128 if quantized else 2) + cached_tokens * 4 * kv_width
    return model.num_hidden_layers * layer_bytes + 2 * model.vocab_size * model.hidden_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=ENGINES)
    parser.add_argument("model")
    parser.add_argument("result", type=Path)
    arguments = parser.parse_args()
    if arguments.name.endswith("launch-list"):
        os.environ["VLLM_ARC_GRAPHS"] = "list"
    choose_device(build=False)
    from vllm import EngineArgs, LLMEngine

    from vllm_arc.layers.kernel_report import KernelReport
    from vllm_arc.worker import model_runner

    if arguments.name == "stock":
        model_runner.bind_kernels = lambda model, dtype, draft=None: KernelReport()
    options, stream_counts = ENGINES[arguments.name]
    settings = EngineArgs(
        arguments.model,
        load_format="dummy",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        max_model_len=_LONGEST,
        max_num_seqs=64,
        max_num_batched_tokens=2048,
        num_gpu_blocks_override=33 * _LONGEST // 64,
        block_size=64,
        kv_cache_memory_bytes=5 << 30,
        enable_prefix_caching=False,
        disable_log_stats=True,
        **options,
    )
    settings.create_model_config()
    sys.stdin.readline()

    ceiling = measure_ceilings()["GB/s"] * 1e9
    engine = LLMEngine.from_engine_args(settings)
    (runner,) = engine.collective_rpc(lambda worker: worker.model_runner)
    fusion, graphs = runner.fusion_report, runner.cudagraph_manager
    result = {
        "device": current_device().card.name,
        "ceiling_gb_per_second": ceiling / 1e9,
        "tracing_seconds": fusion.seconds,
        "capture_seconds": graphs.seconds,
        "graphs": graphs.kind,
        "problems": list(filter(None, [fusion.problem, graphs.problem])),
        "streams": {},
    }
    for streams in stream_counts:
        seconds, length = _step_seconds(engine, streams)
        least = _step_bytes(
            engine.model_config.hf_config, "quantization" in options, streams * length
        )
        result["streams"] |= {
            streams: {
                "tokens_per_second": streams / seconds,
                "share_of_roofline": least / ceiling / seconds,
            }
        }
    arguments.result.write_text(json.dumps(result))
    engine.engine_core.shutdown()


if __name__ == "__main__":
    main()
