"""Refuses the sampling parameters that vLLM accepts but its worker raises on.

An error in the worker would stop the engine, and with it every other request.
"""

import numbers
from collections.abc import Collection, Iterator
from typing import Any

from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.v1.worker.gpu.sample import logit_bias as limits

_INT64 = range(-(2**63), 2**63)
# The limit of min_tokens and max_tokens. The worker adds them to the prompt's length in 32 bits.
LONGEST = 2**30
_INTEGERS = (
    *("n", "top_k", "seed", "max_tokens", "min_tokens", "logprobs", "prompt_logprobs"),
    *("prompt_logprob_start", "stream_interval", "thinking_token_budget"),
)
_TOKEN_LISTS = ("allowed_token_ids", "logit_bias", "logprob_token_ids", "stop_token_ids")

Problem = tuple[str, str]  # the parameter, and what is wrong with it


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Real) and value % 1 == 0


def _type_problems(params: SamplingParams) -> Iterator[Problem]:
    for name in _INTEGERS:
        value = getattr(params, name)
        if isinstance(value, int) and value not in _INT64:
            yield name, "must fit in a signed 64-bit integer"
        elif value is not None and not _is_integer(value):
            yield name, f"must be an integer, not {value!r}"
    for name in _TOKEN_LISTS:
        if not all(isinstance(token, numbers.Integral) for token in getattr(params, name) or ()):
            yield name, "must hold token ids, which are integers"
    for bias in (params.logit_bias or {}).values():
        if not isinstance(bias, numbers.Real) or bias != bias:
            yield "logit_bias", f"must give each token a number, not {bias!r}"


def _problems(params: SamplingParams, end_tokens: Collection[int]) -> Iterator[Problem]:
    yield from _type_problems(params)
    for name, limit in (
        ("allowed_token_ids", limits.MAX_NUM_ALLOWED_TOKEN_IDS),
        ("logit_bias", limits.MAX_NUM_LOGIT_BIAS_TOKENS),
    ):
        if (count := len(getattr(params, name) or ())) > limit:
            yield name, f"has {count} entries, and may have at most {limit}"
    stops, limit = {*params.all_stop_token_ids, *end_tokens}, limits.MAX_NUM_STOP_TOKEN_IDS
    if params.min_tokens and len(stops) > limit:
        counted = f"has {len(stops)} entries with the model's end tokens"
        yield "stop_token_ids", f"{counted}, and with min_tokens may have at most {limit}"
    if params.min_tokens > LONGEST:
        yield "min_tokens", f"may be at most {LONGEST}"
    if params.seed is not None and int(params.seed) + int(params.n) - 1 not in _INT64:
        yield "seed", f"may be at most 2**63 - {params.n}, because each of n replies adds one to it"


def check(params: SamplingParams, end_tokens: Collection[int]) -> None:
    """Raises VLLMValidationError, which the server answers with a 400, for a bad parameter.

    `end_tokens` are the model's own end-of-sequence ids, which count towards the stop tokens.
    """
    for name, problem in _problems(params, end_tokens):
        raise VLLMValidationError(f"{name} {problem}.", parameter=name)
