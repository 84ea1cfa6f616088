"""The sampler's cases: all the kernels between the LM head's logits and the reported tokens."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from benchmarks.cases import Case, randn
from benchmarks.timing import Call, full_size
from vllm_arc.device import current_device
from vllm_arc.ops import sampling

MODES = ("greedy", "chat", "top-p", "logprobs")
_LLAMA, _QWEN = 128256, 248320  # the vocabularies of Llama 3.1 and Qwen3.5


def _with_logprobs(logits: torch.Tensor) -> torch.Tensor:
    return sampling.top_logprobs(logits, sampling.draw(logits, None, sampling.Noise()), 5)[1]


def sampler_call(mode: str, logits: torch.Tensor) -> Call:
    """Returns one step of the sampler, with the settings of benchmarks.workloads."""
    rows, vocabulary = logits.shape
    where = current_device().torch_device
    requests = torch.arange(rows, device=where)

    def each(value: float, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.full((rows,), value, dtype=dtype, device=where)

    if mode == "greedy":
        return partial(sampling.draw, logits, requests, sampling.Noise())
    if mode == "logprobs":
        return partial(_with_logprobs, logits)
    if mode == "top-p":
        noise = sampling.Noise(each(1), requests, requests)
        return partial(
            sampling.draw, logits, requests, noise, None, sampling.Truncation(top_p=each(0.9))
        )
    bits = torch.zeros((rows, -(-vocabulary // 32)), dtype=torch.int32, device=where)
    counts = torch.zeros((rows, vocabulary), dtype=torch.int32, device=where)
    bits[:, ::16], counts[:, ::500] = 1, 1
    return partial(
        sampling.draw,
        logits,
        requests,
        sampling.Noise(each(0.7), requests, requests),
        sampling.Penalties(each(1), each(0), each(1.5), bits, counts),
        sampling.Truncation(each(20, torch.int32), each(0.8), has_top_p_alone=False),
    )


def sampler_case(mode: str, rows: int, vocabulary: int) -> Case:
    """Its logits are flat, which is the hard case for top-p. They are not rotated out of the cache,
    since in a step the LM head has just written them."""

    def ours() -> Sequence[Call]:
        return [sampler_call(mode, randn(rows, vocabulary))]

    return Case(f"sample {mode} {rows}x{vocabulary}", "GB/s", 2 * rows * vocabulary, ours)


def cases() -> Iterator[Case]:
    sizes = ((1, _LLAMA), (1, _QWEN), (32, _LLAMA)) if full_size() else ((1, _LLAMA),)
    for rows, vocabulary in sizes:
        for mode in MODES:
            yield sampler_case(mode, rows, vocabulary)
