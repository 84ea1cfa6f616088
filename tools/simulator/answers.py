"""A real model's answer on a simulated card, and how far the SYCL CPU device's is from it."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import torch

from tools.simulator.device import SimulatedDevice
from tools.simulator.engine import engine
from vllm_arc.device import current_device
from vllm_arc.ops import quantize
from vllm_arc.ops.weight_formats import QuantizedWeight

# In units of the dtype's precision. For fp16 these are 0.02, as in the parity tests, and 0.1.
_MEAN_ROUNDINGS, _WORST_ROUNDINGS = 20, 100
_MAX_OTHER_SCALES = 0.005


@dataclass(frozen=True)
class Question:
    model: str
    dtype: str
    text: str


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: list[int]
    logprobs: list[dict[int, float]]  # of the five likeliest tokens at each position
    target: str  # a failed self-test makes it generic


@dataclass(frozen=True)
class Comparison:
    """The simulated card's answer (`ours`) beside the SYCL CPU device's (`expected`)."""

    ours: Answer
    expected: Answer
    other_scales: float  # the share of int4 scales that the CPU device would choose otherwise
    precision: float

    @property
    def differences(self) -> list[float]:
        """The absolute difference of each log-probability that both answers report."""
        return [
            abs(mine[token] - theirs[token])
            for mine, theirs in zip(self.ours.logprobs, self.expected.logprobs, strict=False)
            for token in mine.keys() & theirs.keys()
        ]

    @property
    def limits(self) -> tuple[float, float]:
        """The limits of the mean difference and of the worst one."""
        return _MEAN_ROUNDINGS * self.precision, _WORST_ROUNDINGS * self.precision

    @property
    def agrees(self) -> bool:
        return (
            self.ours.tokens == self.expected.tokens
            and statistics.fmean(self.differences) <= self.limits[0]
            and max(self.differences) <= self.limits[1]
            and self.other_scales <= _MAX_OTHER_SCALES
        )


def _answer(question: Question, quantizer: Callable[[torch.Tensor], QuantizedWeight]) -> Answer:
    with (
        mock.patch.dict(quantize.SCHEMES, sym_int4=quantizer),
        engine(
            question.model,
            dtype=question.dtype,
            quantization="sym_int4",
            max_model_len=512,
            kv_cache_memory_bytes=256 << 20,
            compilation_config={"decode_cudagraph_capture_request_sizes": [1]},
        ) as llm,
    ):
        from vllm import SamplingParams

        settings = SamplingParams(temperature=0, max_tokens=32, logprobs=5)
        chat = [{"role": "user", "content": question.text}]
        reply = llm.chat(chat, settings, use_tqdm=False)[0].outputs[0]
    logprobs = [{token: one.logprob for token, one in top.items()} for top in reply.logprobs]
    return Answer(reply.text, list(reply.token_ids), logprobs, current_device().manifest.target)


def compare(question: Question, device: SimulatedDevice) -> Comparison:
    """Asks the question on the simulated card and on the current device, with the same weights.

    The card quantizes the model, and the current device reuses the result. Its own search sums in
    another order and would tip a few near ties between scales. That alone moves a small model's
    log-probabilities more than all rounding does.
    """
    weights: list[QuantizedWeight] = []
    differing: list[torch.Tensor] = []

    def search(weight: torch.Tensor) -> QuantizedWeight:
        weights.append(quantize.sym_int4(weight))
        return weights[-1]

    def reuse(weight: torch.Tensor) -> QuantizedWeight:
        chosen = weights.pop(0)
        differing.append((quantize.sym_int4(weight).scales != chosen.scales).flatten())
        return chosen

    with device.in_use():
        ours = _answer(question, search)
    expected = _answer(question, reuse)
    precision = torch.finfo(getattr(torch, question.dtype)).eps
    return Comparison(ours, expected, float(torch.cat(differing).float().mean()), precision)
