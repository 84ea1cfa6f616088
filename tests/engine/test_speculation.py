"""Speculative decoding changes no result."""

import re
from unittest import mock

import pytest
import torch
from scipy.stats import chisquare

from tests.support.drafts import add_head, predictable_model
from tests.support.engines import (
    assert_same_tokens,
    engine,
    generate,
    model_runner,
    random_prompts,
)
from tests.support.images import tiny_processor
from tests.support.memory import place
from tests.support.parity import FP16_ERROR, assert_parity
from tests.support.steady_decode import assert_steady_decode_changes_nothing
from vllm_arc.device.graphs import Graph
from vllm_arc.ops import sampling

pytestmark = pytest.mark.usefixtures("main_device")

DRAFTS = 4
OPTIONS = {
    "dtype": "float16",
    "max_num_batched_tokens": 96,
    "max_model_len": 320,
    "logprobs_mode": "processed_logprobs",
    "skip_tokenizer_init": False,
}
SHARED, *ENDINGS = random_prompts(130, 1, 9, 30, 70)


def mixed_requests(llm, **settings):
    """Four requests with a shared prefix, which arrive and finish at different steps."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": SHARED + ending} for ending in ENDINGS]
    settings = {"temperature": 0, "ignore_eos": True, "logprobs": 2, **settings}
    lengths = [SamplingParams(max_tokens=n, **settings) for n in (70, 7, 41, 24)]
    return llm.generate(prompts, lengths, use_tqdm=False)


SETTINGS = {"greedy": {}, "penalised": {"frequency_penalty": 0.1}}


@pytest.fixture(scope="module")
def models(tmp_path_factory, main_device):
    """For a family: its checkpoint, model and MTP head, and its replies without drafts."""
    made = {}

    def get(family):
        if family not in made:
            directory = tmp_path_factory.mktemp("drafts")
            hybrid = family == "qwen3.5"
            oracle = predictable_model(
                family, directory, **({"mtp_num_hidden_layers": 1} if hybrid else {})
            )
            tiny_processor().tokenizer.save_pretrained(directory)
            head = add_head(oracle, directory) if hybrid else None
            with engine(
                directory, enable_prefix_caching=False, enforce_eager=True, **OPTIONS
            ) as llm:
                replies = {name: mixed_requests(llm, **chosen) for name, chosen in SETTINGS.items()}
            made[family] = directory, oracle, head, replies
        return made[family]

    return get


@pytest.fixture(
    scope="module",
    params=[("qwen3.5", "mtp", True), ("qwen3.5", "ngram", False), ("llama", "ngram", True)],
    ids=str,
)
def speculating(request, models):
    family, method, caching = request.param
    directory, *rest = models(family)
    chosen = {"method": method, "num_speculative_tokens": DRAFTS}
    chosen |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3} if method == "ngram" else {}
    with engine(
        directory, speculative_config=chosen, enable_prefix_caching=caching, **OPTIONS
    ) as llm:
        yield llm, *rest


@pytest.mark.parametrize("name", SETTINGS)
def test_replies_are_those_without_drafts(speculating, name):
    llm, _, _, replies = speculating
    runner = model_runner(llm)
    assert runner.fusion_report.problem is None and runner.cudagraph_manager.problem is None
    outputs = mixed_requests(llm, **SETTINGS[name])
    assert_same_tokens(outputs, replies[name])
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    all_accepted = metrics["vllm:spec_decode_num_accepted_tokens_per_pos"].values[-1]
    assert 0 < all_accepted < metrics["vllm:spec_decode_num_drafts"].value
    if name != "greedy" and runner.cache_config.enable_prefix_caching:
        assert all(output.num_cached_tokens for output in outputs)


def test_steady_steps_change_nothing(speculating):
    assert_steady_decode_changes_nothing(speculating[0])


def test_fused_verification_draws_what_vllms_stages_do(speculating):
    llm, replies = speculating[0], []
    chat = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 0.2, "seed": 3}
    for fuses in (True, False):
        assert llm.reset_prefix_cache()
        with mock.patch.object(model_runner(llm).sampler, "fuses", return_value=fuses):
            outputs = generate(llm, random_prompts(5, 9, 7), max_tokens=16, **chat)
        replies.append([output.outputs[0].token_ids for output in outputs])
    assert replies[0] == replies[1]


def test_a_seed_draws_what_it_would_without_drafts(speculating, main_device):
    llm, oracle, *_ = speculating
    agreed = []
    for output in mixed_requests(llm, temperature=0.4, seed=5):
        prompt, reply = output.prompt_token_ids, output.outputs[0].token_ids
        with torch.no_grad():
            logits = oracle(torch.tensor([[*prompt, *reply]])).logits[0, len(prompt) - 1 : -1]
        positions = place(torch.arange(len(reply)) + len(prompt) - 1)
        draws = sampling.sample(place(logits), 0 * positions, place([0.4]), place([5]), positions)
        agreed += (draws.cpu() == torch.tensor(reply)).tolist()
    assert sum(agreed) >= len(agreed) - 2  # near ties


def test_a_grammar_holds_for_drafts(speculating):
    from vllm.sampling_params import StructuredOutputsParams

    grammar = StructuredOutputsParams(regex=r"(%1[0-5]){12}")
    for output in generate(
        speculating[0], random_prompts(5, 30), max_tokens=36, structured_outputs=grammar
    ):
        assert re.fullmatch(grammar.regex, output.outputs[0].text)


def test_rejected_drafts_leave_no_trace(speculating):
    llm, oracle, *_ = speculating
    assert_parity(llm, oracle, random_prompts(1, 20, 100), new_tokens=60)
    # A next turn starts from the states that were cached while drafts were verified.
    first = mixed_requests(llm)[0]
    turn = [*first.prompt_token_ids, *first.outputs[0].token_ids, 7]
    (second,) = generate(llm, [turn], max_tokens=1, logprobs=5)
    with torch.no_grad():
        truth = oracle(torch.tensor([turn])).logits[0, -1].log_softmax(-1)
    for token, ours in second.outputs[0].logprobs[0].items():
        assert abs(ours.logprob - truth[token]) <= FP16_ERROR


def test_sampling_keeps_the_distribution(speculating):
    """Checks the second token, which is the first that can be a draft, among four allowed ones."""
    llm, oracle, *_ = speculating
    allowed, prompt, count = [10, 11, 12, 13], [10, 11, 12, 13, 11], 240
    with torch.no_grad():
        logits = (
            oracle(torch.tensor([[*prompt, token] for token in allowed])).logits[:, -2:, allowed]
            / 2
        )
    joint = logits[0, 0].double().softmax(-1)[:, None] * logits[:, 1].double().softmax(-1)
    (output,) = generate(
        llm, [prompt], n=count, max_tokens=3, temperature=2, seed=0, allowed_token_ids=allowed
    )
    seen = torch.tensor([4 * (o.token_ids[0] - 10) + o.token_ids[1] - 10 for o in output.outputs])
    assert chisquare(seen.bincount(minlength=16), count * joint.flatten()).pvalue > 1e-3


def test_drafts_are_what_the_method_defines(speculating, monkeypatch):
    llm, oracle, head, _ = speculating
    runner, proposals = model_runner(llm), []
    propose = runner.speculator.propose

    def watched(batch, *args, **kwargs):
        drafts = propose(batch, *args, **kwargs)
        for slot, own in zip(batch.idx_mapping.tolist(), drafts.tolist(), strict=True):
            known = int(runner.req_states.total_len.gpu[slot])
            proposals.append((runner.req_states.all_token_ids.gpu[slot, :known].tolist(), own))
        return drafts

    monkeypatch.setattr(runner.speculator, "propose", watched)
    with mock.patch.object(Graph, "replay", autospec=True, side_effect=Graph.replay) as replay:
        generate(llm, random_prompts(11, 4, 7, seed=3), max_tokens=18)  # one row is padding
    if runner.speculative_config.method == "mtp":
        assert sum(call.args[0].has_host_work for call in replay.call_args_list) > 3
    for history, drafts in proposals:
        known = len(history)
        if runner.speculative_config.method == "mtp":
            for draft, logits in zip(drafts, head.draft(oracle, history, DRAFTS), strict=True):
                assert logits.max() - logits[draft] <= FP16_ERROR
                if draft != logits.argmax():
                    break
            continue
        matches = [
            (n, end)
            for n in (1, 2, 3)
            for end in range(n, known)
            if history[end - n : end] == history[-n:]
        ]
        following = history[max(matches)[1] :] if matches else []
        assert drafts == [*following, *history[-1:] * DRAFTS][:DRAFTS]
    assert len(proposals) > 5
