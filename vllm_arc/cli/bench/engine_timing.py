"""Times the requests of `vllm-arc bench` on an engine in this process."""

import os
import random
import statistics
import time
import uuid
from collections.abc import Sequence
from typing import Any

import torch

from vllm_arc.device import current_device
from vllm_arc.device.timing import wall_seconds


def _copy_bandwidth() -> float:
    """Returns a copy's bandwidth in GB/s. The data is random, as some cards compress memory."""
    source = torch.rand(1 << 25, device=current_device().torch_device)
    target = torch.empty_like(source)
    fastest = min(wall_seconds(lambda: target.copy_(source)) for _ in range(20))
    return 2 * source.nbytes / fastest / 1e9


def _start(model: str, options: Sequence[str], max_model_len: int, batch: int) -> Any:
    """Returns an engine with just enough KV cache, and the model's memory footprint."""
    from vllm import EngineArgs, LLMEngine
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from vllm_arc.config import sizing

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm-arc bench MODEL --"))
    parser.set_defaults(
        model=model,
        max_model_len=max_model_len,
        max_num_seqs=batch,
        enable_prefix_caching=False,
        disable_log_stats=True,
    )
    settings = EngineArgs.from_cli_args(parser.parse_args(list(options)))
    config = settings.create_engine_config(UsageContext.LLM_CLASS)
    if (
        config.model_config.max_model_len < max_model_len
        or config.scheduler_config.max_num_seqs < batch
    ):
        raise ValueError(
            f"This needs --max-model-len {max_model_len} and --max-num-seqs {batch}, or more."
        )
    # A cache that fills the card would make every model's peak the same.
    footprint, cache = sizing.footprint(config), config.cache_config
    if footprint and not cache.kv_cache_memory_bytes:
        tokens = (
            config.model_config.max_model_len + 2 * cache.block_size
        ) * batch + cache.block_size
        # A hybrid's request holds two recurrent states, and its pages are as large as one.
        state = sum(size for size, window in footprint.caches if window == 1)
        min_bytes = tokens * (footprint.kv_bytes(1) - state) + 4 * (batch + 1) * state
        cache.kv_cache_memory_bytes = int(1.25 * min_bytes)
    return LLMEngine.from_vllm_config(config, disable_log_stats=True), footprint


def _round(engine: Any, inputs: int, outputs: int, batch: int) -> tuple[float, float]:
    """Returns the mean seconds to a request's first token, and between its later tokens."""
    from vllm import SamplingParams

    settings = SamplingParams(temperature=0, max_tokens=outputs, ignore_eos=True, detokenize=False)
    tokens = range(engine.model_config.get_vocab_size())
    prompts = [random.Random(seed).choices(tokens, k=inputs) for seed in range(batch)]
    first: dict[str, float] = {}
    last: dict[str, float] = {}
    start = time.perf_counter()
    for prompt in prompts:
        engine.add_request(
            uuid.uuid4().hex, {"type": "token", "prompt_token_ids": prompt}, settings
        )
    while engine.has_unfinished_requests():
        for output in engine.step():
            if output.outputs[0].finish_reason == "error":
                raise ValueError("A request failed; the cause is in the log above.")
            last[output.request_id] = time.perf_counter() - start
            first.setdefault(output.request_id, last[output.request_id])
    to_first = statistics.mean(first.values())
    return to_first, (statistics.mean(last.values()) - to_first) / (outputs - 1)


def measure(
    model: str, options: Sequence[str], pairs: Sequence[tuple[int, int]], batch: int, rounds: int
) -> dict[str, Any]:
    """Returns the result that `--json` prints, with a row for each (input, output) token count."""
    device = current_device()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    engine, footprint = _start(model, options, max(map(sum, pairs)), batch)
    try:
        (weight_bytes,) = engine.collective_rpc(
            lambda worker: worker.model_runner.kernel_report.weight_bytes
        )
        measured = []
        for inputs, outputs in pairs:
            _, *times = (_round(engine, inputs, outputs, batch) for _ in range(rounds + 1))
            first, between = map(statistics.median, zip(*times, strict=True))
            measured.append((inputs, outputs, first, between, device.peak_memory()))
    finally:
        engine.engine_core.shutdown()
    bandwidth = device.card.bandwidth or _copy_bandwidth()
    rows = []
    for inputs, outputs, first, between, peak in measured:
        step_bytes = weight_bytes + (
            batch * footprint.kv_bytes(inputs + outputs // 2) if footprint else 0
        )
        rows.append(
            {
                "input_tokens": inputs,
                "output_tokens": outputs,
                "batch": batch,
                "first_token_ms": round(1e3 * first, 1),
                "next_token_ms": round(1e3 * between, 2),
                "tokens_per_second": round(batch / between, 1),
                "peak_memory_gib": round(peak / 2**30, 2),
                "bandwidth_percent": round(100 * step_bytes / between / (bandwidth * 1e9), 1),
            }
        )
    how = "rated" if device.card.bandwidth else "measured by a copy"
    return {
        "model": model,
        "card": device.card.name,
        "bandwidth": f"{bandwidth:.0f} GB/s {how}",
        "rows": rows,
    }
