"""Scheduling and sampling features, on one engine whose cache is small enough to run out."""

import os

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

from tests.support.engines import (
    engine,
    generate,
    model_runner,
    random_prompts,
    tiny_model,
)
from tests.support.parity import assert_parity
from tests.support.steady_decode import assert_steady_decode_changes_nothing, coming_and_going
from vllm_arc.device import watchdog

PROMPT = random_prompts(40)[0]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("qwen3")
    return directory, tiny_model("qwen3", directory)


@pytest.fixture(scope="module")
def llm(checkpoint, main_device):
    small = {"max_model_len": 256, "num_gpu_blocks_override": 24, "max_num_batched_tokens": 48}
    small["kv_cache_memory_bytes"] = None  # so that memory is measured, as it is for users
    with engine(checkpoint[0], dtype="float16", block_size=16, **small) as started:
        yield started


@pytest.fixture(scope="module")
def first_logits(checkpoint):
    with torch.no_grad():
        return checkpoint[1](torch.tensor([PROMPT])).logits[0, -1]


def tokens(llm, prompts=(PROMPT,), **settings):
    outputs = generate(llm, prompts, **settings)
    return [list(reply.token_ids) for output in outputs for reply in output.outputs]


def first_tokens(llm, **settings):
    drawn = tokens(llm, n=48, max_tokens=1, temperature=1.0, seed=0, **settings)
    return {token for (token,) in drawn}


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == name)


def test_preemption_keeps_answers_right(llm, checkpoint):
    before = counter(llm, "vllm:num_preemptions")
    prompts = random_prompts(50, 61, 33, 47, 58, 64, seed=5)
    assert_parity(llm, checkpoint[1], prompts, new_tokens=70)
    assert counter(llm, "vllm:num_preemptions") > before


def test_prefix_caching(llm):
    prompts = random_prompts(100, seed=9)
    cold, warm = (generate(llm, prompts, max_tokens=4, logprobs=0)[0] for _ in range(2))
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 96)
    assert warm.outputs[0].token_ids == cold.outputs[0].token_ids
    expected = pytest.approx(cold.outputs[0].cumulative_logprob, abs=0.02)
    assert warm.outputs[0].cumulative_logprob == expected


def test_steady_decode_steps_match_general_ones(llm):
    before = counter(llm, "vllm:num_preemptions")
    outputs = assert_steady_decode_changes_nothing(llm, lambda llm: coming_and_going(llm, 190))
    assert any(output.num_cached_tokens for output in outputs)
    assert counter(llm, "vllm:num_preemptions") > before


def test_a_cache_full_of_nan_does_not_reach_later_requests(llm):
    prompts = random_prompts(1, 63, 64, 65, seed=3)
    llm.reset_prefix_cache()
    clean = tokens(llm, prompts, max_tokens=5)
    llm.reset_prefix_cache()
    with torch.inference_mode():
        for cache in model_runner(llm).kv_caches:
            cache.fill_(torch.nan)
    assert tokens(llm, prompts, max_tokens=5) == clean


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "temperature": 1.0,
            "top_k": 9,
            "top_p": 0.9,
            "min_p": 0.1,
            "repetition_penalty": 1.1,
            "logprobs": 2,
            "prompt_logprobs": 1,
        },
    ],
    ids=["greedy", "sampled"],
)
def test_nan_logits_fail_their_request_alone(llm, settings):
    poisoned, healthy = [2, *PROMPT], random_prompts(20, seed=8)[0]
    clean = tokens(llm, [poisoned, healthy], max_tokens=5)
    llm.reset_prefix_cache()
    row = model_runner(llm).model.model.embed_tokens.weight.data[2]
    saved = row.clone()
    with torch.inference_mode():
        row.fill_(torch.nan)
        try:
            outputs = generate(llm, [poisoned, healthy], max_tokens=5, **settings)
        finally:
            row.copy_(saved)
    failed, spared = (output.outputs[0] for output in outputs)
    assert (failed.finish_reason, list(failed.token_ids)) == ("error", [])
    assert spared.finish_reason == "length"
    # The same prompt would find its pages of NaN in the prefix cache.
    assert tokens(llm, [poisoned, healthy], max_tokens=5) == clean


def test_the_watchdog_covers_each_part_of_a_step(llm, monkeypatch):
    runner, watched = model_runner(llm), {}
    dog = watchdog._of_process(os.getpid())

    def spy_on(owner, name):
        original = getattr(owner, name)

        def spy(*args, **kwargs):
            watched[name] = watched.get(name, True) and bool(dog._waits)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, spy)

    for owner, name in ((runner, "execute_model"), (runner, "sample"), (AsyncOutput, "get_output")):
        spy_on(owner, name)
    tokens(llm, max_tokens=3)
    assert watched == {"execute_model": True, "sample": True, "get_output": True} and not dog._waits


def test_seeds(llm):
    def sampled(seed):
        return tokens(llm, max_tokens=12, temperature=1.0, seed=seed)

    assert sampled(1) == sampled(1) != sampled(2)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5},
        {"temperature": 1.3, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3},
        {"frequency_penalty": 1.0},
    ],
    ids=["chat", "top-p", "greedy"],
)
def test_the_fused_sampler_agrees_with_vllms_stages(llm, settings, monkeypatch):
    """A bias of zero changes no logit, but only the stages apply one."""
    staged_steps, stages = [], Sampler.__call__

    def counted(*arguments):
        staged_steps.append(1)
        return stages(*arguments)

    def replies(**more):
        llm.reset_prefix_cache()
        prompts = random_prompts(9, 70, seed=4)  # the second takes two steps
        outputs = generate(llm, prompts, max_tokens=8, seed=3, logprobs=3, **settings, **more)
        return [(output.outputs[0].token_ids, output.outputs[0].logprobs) for output in outputs]

    monkeypatch.setattr(Sampler, "__call__", counted)
    fused = replies()
    assert not staged_steps
    assert replies(logit_bias={5: 0.0}) == fused and staged_steps
    # With a grammar, the processed logits are written out in one pass.
    detector = model_runner(llm)._empty_masks
    begin = detector.begin
    monkeypatch.setattr(detector, "begin", lambda batch, has_grammar: begin(batch, True))
    staged_steps.clear()
    assert replies() == fused and staged_steps


def test_top_k(llm, first_logits):
    assert first_tokens(llm, top_k=2) == set(first_logits.topk(2).indices.tolist())


def test_top_p(llm, first_logits):
    ordered = first_logits.softmax(0).sort(descending=True)
    between_third_and_fourth = float(ordered.values[:3].sum() + ordered.values[3] / 2)
    assert first_tokens(llm, top_p=between_third_and_fourth) == set(ordered.indices[:4].tolist())


def test_min_p(llm, first_logits):
    top = first_logits.topk(3)
    share = float((top.values[1:].mean() - top.values[0]).exp())
    assert first_tokens(llm, min_p=share) == set(top.indices[:2].tolist())


def test_logit_bias_and_allowed_tokens(llm):
    assert tokens(llm, max_tokens=3, logit_bias={77: 100}) == [[77] * 3]
    assert set(tokens(llm, max_tokens=9, allowed_token_ids=[5, 6])[0]) <= {5, 6}


def test_penalties(llm):
    # The bias alone would repeat one token for ever.
    def count(**penalty):
        return tokens(llm, max_tokens=30, logit_bias={77: 12}, **penalty)[0].count(77)

    assert count() == 30
    assert 1 < count(frequency_penalty=2.0) < 12
    assert 1 <= count(repetition_penalty=20.0) < 5
    assert count(frequency_penalty=-0.1, presence_penalty=2.0) == 30


def test_min_tokens(llm):
    settings = {"logit_bias": {9: 100}, "stop_token_ids": [9], "ignore_eos": False}
    (reply,) = tokens(llm, min_tokens=4, max_tokens=20, **settings)
    assert len(reply) == 5 and reply.index(9) == 4


class Float64Trap(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.caught = 0, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.operations += 1
        if getattr(result, "dtype", None) == torch.float64:
            self.caught.append(function)
        return result


def test_no_float64_tensor_is_made(llm):
    """Alchemist has no double precision."""
    settings = {"top_k": 20, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1}
    with Float64Trap() as trap:
        tokens(llm, max_tokens=3, temperature=0.8, logprobs=2, prompt_logprobs=2, **settings)
    assert trap.operations > 100 and not trap.caught
