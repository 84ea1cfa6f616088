"""What benchmarks.serving asks of a running engine: decode steps, prompts and profiles."""

import contextlib
import itertools
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    # Qwen recommends these for chat.
    "chat": {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5},
    "top-p": {"temperature": 1.0, "top_p": 0.9},
    "logprobs": {"temperature": 0, "logprobs": 5},
}
_ROUNDS = 3
_MAX_NEW_TOKENS = 256
_request_ids = map(str, itertools.count())


def _add_request(engine: Any, prompt_tokens: int, **settings: Any) -> str:
    from vllm import SamplingParams

    name = next(_request_ids)
    prompt = random.Random(name).choices(
        range(engine.model_config.get_vocab_size()), k=prompt_tokens
    )
    engine.add_request(
        name,
        {"type": "token", "prompt_token_ids": prompt},
        SamplingParams(ignore_eos=True, detokenize=False, **settings),
    )
    return name


@contextlib.contextmanager
def decoding(
    engine: Any, streams: int, prompt_tokens: int, sampling: Mapping[str, Any]
) -> Iterator[None]:
    """Within this context, each step of the engine decodes a token of every stream."""
    names = [
        _add_request(engine, prompt_tokens, max_tokens=_MAX_NEW_TOKENS, **sampling)
        for _ in range(streams)
    ]
    while len(engine.step()) < streams:
        if not engine.has_unfinished_requests():
            raise RuntimeError(f"The KV cache does not hold {streams} streams at once.")
    for _ in range(4):
        engine.step()
    yield
    engine.abort_request(names)
    for _ in range(2):  # drains the steps that were scheduled ahead
        engine.step()


def step_seconds(engine: Any, streams: int, steps: int) -> float:
    """Returns the median, over a few rounds of `steps`, of the time of one decode step."""
    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        tokens = sum(len(engine.step()) for _ in range(steps))
        rounds.append((time.perf_counter() - start) * streams / tokens)
    return statistics.median(rounds)


def mean_context(prompt_tokens: int, steps: int) -> int:
    """Returns about how long a stream is while step_seconds() runs."""
    return prompt_tokens + _ROUNDS * steps // 2


def answer_one_prompt(engine: Any, prompt_tokens: int) -> float:
    """Returns the seconds from adding a request to getting its first token."""
    _add_request(engine, prompt_tokens, temperature=0, max_tokens=1)
    start = time.perf_counter()
    while not engine.step():
        pass
    seconds = time.perf_counter() - start
    engine.step()  # lets the runner drop the request
    return seconds


def first_token_seconds(engine: Any, prompt_tokens: int) -> float:
    answer_one_prompt(engine, prompt_tokens)
    repeats = 3 if prompt_tokens > 1024 else 7
    return statistics.median(answer_one_prompt(engine, prompt_tokens) for _ in range(repeats))


def profile(action: Callable[[], object], repeats: int) -> dict[str, Any] | None:
    """Returns what the GPU does in one `action`, by torch's profiler; None if it sees nothing."""
    torch.accelerator.synchronize()
    with torch.profiler.profile() as profiler:
        for _ in range(repeats):
            action()
        torch.accelerator.synchronize()
    counts: Counter[str] = Counter()
    microseconds: Counter[str] = Counter()
    for event in profiler.profiler.kineto_results.events():
        if event.device_type() != torch.autograd.DeviceType.CPU:
            counts[event.name()[:100]] += 1
            microseconds[event.name()[:100]] += event.duration_ns() / 1e3
    if not counts:
        return None
    copies = sum(count for name, count in counts.items() if name.startswith(("Memcpy", "Memset")))
    return {
        "launches": round((counts.total() - copies) / repeats),
        "copies": round(copies / repeats),
        "busy_ms": microseconds.total() / repeats / 1e3,
        "kernels": {
            name: {"launches": counts[name] / repeats, "microseconds": total / repeats}
            for name, total in microseconds.most_common()
        },
    }
