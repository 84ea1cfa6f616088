"""Starts the engines of `vllm-arc bench` in this process, and times requests on them."""

import contextlib
import gc
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.config import VllmConfig
from vllm.usage.usage_lib import UsageContext

from vllm_arc.cli.arguments import engine_options
from vllm_arc.config import sizing
from vllm_arc.device import current_device


@dataclass
class Reply:
    """When a request's first and last tokens came, in seconds, and how many came at each step."""

    first: float
    last: float = 0.0
    steps: list[int] = field(default_factory=list)


def parse(model: str, options: Sequence[str], max_model_len: int, batch: int) -> EngineArgs:
    """Returns the engine's options, with defaults that suit a benchmark of that size."""
    return engine_options(
        "bench",
        model,
        options,
        max_model_len=max_model_len,
        max_num_seqs=batch,
        enable_prefix_caching=False,
    )


def speculates(settings: EngineArgs) -> bool:
    return bool(settings.speculative_config or settings.spec_method or settings.spec_model)


def with_drafts(settings: EngineArgs, count: int) -> EngineArgs:
    """Changes the number of drafts in `settings`, and returns them. Zero turns drafts off."""
    settings.spec_tokens = None
    if count:
        given = settings.speculative_config or {}
        settings.speculative_config = given | {"num_speculative_tokens": count}
    else:
        settings.speculative_config = settings.spec_method = settings.spec_model = None
    return settings


def _shrink_cache(config: VllmConfig, batch: int) -> None:
    """Asks for just enough KV cache. One that fills the card would make every peak the same."""
    footprint, cache = sizing.footprint(config), config.cache_config
    if not footprint or cache.kv_cache_memory_bytes:
        return
    tokens = (config.model_config.max_model_len + 2 * cache.block_size) * batch + cache.block_size
    # A hybrid's request holds two recurrent states, and its pages are as large as one. With
    # drafts, the footprint's state includes their pages, and is at least twice as large.
    state = sum(size for size, window in footprint.caches if window == 1)
    for_tokens, for_states = tokens * (footprint.kv_bytes(1) - state), 4 * (batch + 1) * state
    if config.speculative_config:
        # A drafter's layers leave vLLM's groups of layers uneven, and it pads them to one size.
        for_tokens, for_states = 2 * for_tokens, for_states // 2
    cache.kv_cache_memory_bytes = int(1.25 * (for_tokens + for_states))


@contextlib.contextmanager
def running(settings: EngineArgs, max_model_len: int, batch: int) -> Iterator[LLMEngine]:
    """Yields an engine for `batch` requests of that length.

    The caller must have dropped any earlier engine, whose memory is freed first.
    """
    if settings.data_parallel_size > 1:
        raise ValueError(
            "Data parallel ranks need a server to share out the requests. Leave out "
            "--data-parallel-size, or run `vllm bench serve` against `vllm serve`."
        )
    gc.collect()
    if current_device().is_gpu:
        torch.accelerator.empty_cache()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    config = settings.create_engine_config(UsageContext.LLM_CLASS)
    if (
        config.model_config.max_model_len < max_model_len
        or config.scheduler_config.max_num_seqs < batch
    ):
        raise ValueError(
            f"This needs --max-model-len {max_model_len} and --max-num-seqs {batch}, or more."
        )
    _shrink_cache(config, batch)
    engine = LLMEngine.from_vllm_config(config, disable_log_stats=True)
    try:
        yield engine
    finally:
        engine.engine_core.shutdown()
        config.compilation_config.static_forward_context.clear()  # it holds the layers


def generate(engine: LLMEngine, prompts: Sequence[list[int]], **settings: Any) -> list[Reply]:
    """Runs the prompts at once, with these sampling parameters."""
    replies: dict[str, Reply] = {}
    start = time.perf_counter()
    for seed, prompt in enumerate(prompts):
        engine.add_request(
            uuid.uuid4().hex,
            {"type": "token", "prompt_token_ids": prompt},
            SamplingParams(seed=seed, detokenize=False, **settings),
        )
    while engine.has_unfinished_requests():
        for output in engine.step():
            now, (text,) = time.perf_counter() - start, output.outputs
            if text.finish_reason == "error":
                raise ValueError("A request failed; the cause is in the log above.")
            reply = replies.setdefault(output.request_id, Reply(now))
            reply.last = now
            reply.steps.append(len(text.token_ids) - sum(reply.steps))
    return list(replies.values())
