"""Each method's drafts are those of its reference, and change no reply.

A random drafter is seldom right. So the tests record its drafts, and have the engine verify others,
which agree with the reply up to a random point. That gives every number of accepted drafts.
"""

import random
import re
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from scipy.stats import chisquare

from tests.engine.test_images import noise
from tests.engine.test_lora_and_pooling import adapter
from tests.support import devices, drafters
from tests.support.engines import (
    SMOL,
    VOCABULARY,
    assert_same_tokens,
    engine,
    generate,
    loaded,
    quantized_like_the_engine,
    random_prompts,
    tiny_model,
)
from tests.support.images import IMAGE, tiny_processor, tiny_vision_model
from tests.support.parity import FP16_ERROR, FP16_WORST
from vllm_arc.ops import reference

pytestmark = pytest.mark.usefixtures("main_device")

LONGEST = 256
SHARED, *ENDINGS = random_prompts(150, 1, 9, 30, 70, 4)
# The prompts take several steps, the requests end at different ones, and the fourth at LONGEST.
PROMPTS, LENGTHS = [SHARED + ending for ending in ENDINGS], (50, 7, 30, 36, 20)
TEMPERATURES, ADAPTED = (0, 0, 0.7, 0, 1.5), (False, True, False, False, True)

TARGETS = {
    "llama": {"num_hidden_layers": 3},
    "qwen3": {"num_hidden_layers": 3},
    "qwen3.5": {"mtp_num_hidden_layers": 1},
    "gemma4": {
        **drafters.DENSE_GEMMA,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
}
Centroids = partial(
    drafters.Gemma4Assistant,
    use_ordered_embeddings=True,
    num_centroids=32,
    centroid_intermediate_top_k=4,
)
SAMPLED = {"draft_sample_method": "probabilistic"}
LORA, INT8_CACHE = {"enable_lora": True}, {"kv_cache_dtype": "int8_per_token_head"}
TWO_RANKS = {"tensor_parallel_size": 2}


@dataclass
class Case:
    family: str
    drafter: type
    drafts: int
    speculative: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)


CASES = {
    "dflash2-lora": Case("llama", drafters.DFlash2, 7, SAMPLED, LORA),
    "draft-model": Case("qwen3", drafters.DraftModel, 3, SAMPLED),
}
SLOW_CASES = {
    "dflash-hybrid": Case("qwen3.5", drafters.FullDFlash, 15, SAMPLED, {"prefix_match_unit": 16}),
    "dflash-int8": Case("qwen3", drafters.DFlash, 4, {"quantization": "sym_int8"}, INT8_CACHE),
    "dflash-own-formats": Case("qwen3", drafters.DFlash, 3, {"quantization": "fp8", **INT8_CACHE}),
    "dflash2-two-ranks": Case("qwen3.5", drafters.DFlash2, 7, {}, TWO_RANKS),
    "eagle3-lora": Case("llama", drafters.Eagle3, 3, SAMPLED, LORA),
    "eagle3-hybrid-int8": Case(
        "qwen3.5", drafters.Eagle3, 4, {}, INT8_CACHE | {"prefix_match_unit": 16}
    ),
    "eagle3-two-ranks": Case("qwen3", drafters.Eagle3, 3, SAMPLED, TWO_RANKS),
    "gemma4-lora": Case("gemma4", drafters.Gemma4Assistant, 4, SAMPLED, LORA),
    "gemma4-centroids-int8": Case("gemma4", Centroids, 3, {}, INT8_CACHE),
    "gemma4-two-ranks": Case("gemma4", Centroids, 3, SAMPLED, TWO_RANKS),
    "draft-model-int8-lora": Case(
        "llama", drafters.DraftModel, 1, {"quantization": "sym_int4"}, INT8_CACHE | LORA
    ),
    "draft-model-hybrid-two-ranks": Case(
        "qwen3.5", drafters.DraftModel, 4, {}, TWO_RANKS | {"prefix_match_unit": 16}
    ),
    "draft-model-own-cache": Case("qwen3", drafters.DraftModel, 2, INT8_CACHE),
    "mtp-sampled": Case("qwen3.5", drafters.Mtp, 3, SAMPLED),
}


class Served:
    """A case's models and references, and its replies without drafts."""

    def __init__(self, case, directory):
        self.case, self.directory = case, directory
        self.model = tiny_model(case.family, directory, **TARGETS[case.family])
        tiny_processor().tokenizer.save_pretrained(directory)
        self.drafter, self.adapted = case.drafter(self.model, directory), None
        if "enable_lora" in case.options:
            layers = ["q_proj", "o_proj", "down_proj"]
            self.adapted = adapter(self.model, directory / "lora", 8, layers).merge_and_unload()
        if scheme := case.speculative.get("quantization"):
            quantized_like_the_engine(getattr(self.drafter, "model", self.drafter), scheme, False)
        self.options = {"dtype": "float16", "skip_tokenizer_init": False, "max_model_len": LONGEST}
        self.options |= {"max_num_batched_tokens": 128, **case.options}
        with engine(
            directory, enforce_eager=True, **self.options | {"tensor_parallel_size": 1}
        ) as llm:
            self.replies = self.ask(llm)

    def ask(self, llm):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        lora = self.adapted and LoRARequest("lora", 1, str(self.directory / "lora"))
        settings = [
            SamplingParams(temperature=heat, max_tokens=n, seed=seed, ignore_eos=True, logprobs=2)
            for seed, (n, heat) in enumerate(zip(LENGTHS, TEMPERATURES, strict=True))
        ]
        return llm.generate(
            [{"prompt_token_ids": prompt} for prompt in PROMPTS],
            settings,
            lora_request=[lora if adapted else None for adapted in ADAPTED] if lora else None,
            use_tqdm=False,
        )


@pytest.fixture(
    scope="module",
    params=[*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CASES)],
)
def served(request, tmp_path_factory, main_device):
    case = (CASES | SLOW_CASES)[request.param]
    with pytest.MonkeyPatch.context() as patch:
        if "tensor_parallel_size" in case.options:
            if devices.REHEARSING:
                pytest.skip("the ranks' processes run on the CPU device")
            patch.setenv("VLLM_ARC_SELFTEST", "off")
        served = Served(case, tmp_path_factory.mktemp("drafters"))
        chosen = {"method": served.drafter.method, "model": str(served.drafter.directory)}
        chosen |= {"num_speculative_tokens": case.drafts, **case.speculative}
        with engine(served.directory, speculative_config=chosen, **served.options) as served.llm:
            yield served


def tokens_of(output):
    return [*output.prompt_token_ids, *output.outputs[0].token_ids]


def record_drafts(worker, replies):
    """Notes (seed, tokens so far, drafts) of each proposal, and passes on parts of `replies`."""
    runner, draw = worker.model_runner, random.Random(0)
    propose, states, worker.proposals = runner.speculator.propose, runner.req_states, []

    def propose_others(batch, *args, **kwargs):
        drafts = propose(batch, *args, **kwargs).clone()
        for row, slot in enumerate(batch.idx_mapping_np.tolist()):
            known, seed = (
                int(states.total_len.gpu[slot]),
                runner.sampler.sampling_states.seeds.np[slot],
            )
            if known > len(PROMPTS[seed]):
                tokens = states.all_token_ids.gpu[slot, :known].tolist()
                worker.proposals.append((int(seed), tokens, drafts[row].tolist()))
                right = replies[seed][known:][: draw.choice([0, 1, 2, 3, drafts.shape[1]])]
                right = right[: drafts.shape[1]]
                drafts[row, : len(right)] = torch.tensor(right, dtype=drafts.dtype)
        return drafts

    runner.speculator.propose = propose_others
    worker.restore = lambda: setattr(runner.speculator, "propose", propose)


def stop_recording(worker):
    worker.restore()
    return worker.proposals


def accepted_and_steps(llm):
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    accepted = metrics["vllm:spec_decode_num_accepted_tokens_per_pos"].values
    return torch.tensor([*accepted, metrics["vllm:spec_decode_num_drafts"].value])


def problems_of(worker):
    runner, graphs = worker.model_runner, worker.model_runner.cudagraph_manager
    return runner.fusion_report.problem, graphs.problem, graphs.drafts is not None


def test_the_model_and_its_drafter_are_fused_and_replayed(served):
    assert set(served.llm.collective_rpc(problems_of)) == {(None, None, True)}


@torch.no_grad()
def shortfalls(served, outputs, proposals):
    """For each draft, how far the reference scores it below its own choice."""
    models = [served.adapted if served.adapted and own else served.model for own in ADAPTED]
    targets = [drafters.Target.of(m, tokens_of(o)) for m, o in zip(models, outputs, strict=True)]
    for seed, tokens, drafts in proposals:
        # vLLM may skip drafts after a reply's end, and clamps positions at the longest sequence.
        if len(tokens) >= len(targets[seed].logits) or len(tokens) + 2 * len(drafts) > LONGEST:
            continue
        scores, heat = served.drafter.scores(targets[seed], tokens, drafts), TEMPERATURES[seed]
        if heat and "draft_sample_method" in served.case.speculative:
            positions = len(tokens) - 1 + torch.arange(len(drafts))
            scores += heat * reference.gumbel_noise(torch.tensor([seed]), positions, VOCABULARY)
        yield scores.amax(1) - scores[range(len(drafts)), drafts]


@pytest.mark.parametrize("prefix", ["computed", "cached"])
def test_drafts_are_the_references_and_replies_do_not_change(served, prefix):
    llm = served.llm
    if prefix == "computed":
        llm.reset_prefix_cache()
    else:
        served.ask(llm)
    before = accepted_and_steps(llm)
    llm.collective_rpc(record_drafts, args=([tokens_of(reply) for reply in served.replies],))
    outputs = served.ask(llm)
    proposals, *other_ranks = llm.collective_rpc(stop_recording)
    assert all(theirs == proposals for theirs in other_ranks)
    assert prefix == "computed" or all(output.num_cached_tokens for output in outputs)
    *accepted, steps = accepted_and_steps(llm) - before
    assert 0 < accepted[-1] <= accepted[0] < steps

    greedy = [row for row, heat in enumerate(TEMPERATURES) if not heat]
    assert_same_tokens([outputs[row] for row in greedy], [served.replies[row] for row in greedy])

    short = torch.cat(list(shortfalls(served, outputs, proposals)))
    print(f"{len(short)} drafts, {int((short > 0).sum())} differ, by {short[short > 0].tolist()}")
    # Rounding may turn a near tie, and those are rare.
    assert len(short) > 30 and short.count_nonzero() < len(short) / 20
    # A quantized cache rounds more. One draft of DFlash2 on the hybrid falls 0.053 short.
    is_coarse = "kv_cache_dtype" in served.case.options or (
        served.case.drafter is drafters.DFlash2 and served.case.family == "qwen3.5"
    )
    assert short.max() <= (FP16_WORST if is_coarse else FP16_ERROR)


def test_a_grammar_holds_for_drafts(served):
    from vllm.sampling_params import StructuredOutputsParams

    grammar = StructuredOutputsParams(regex=r"(%1[0-5]){6}")
    prompts = random_prompts(5, 30)
    for output in generate(served.llm, prompts, max_tokens=18, structured_outputs=grammar):
        assert re.fullmatch(grammar.regex, output.outputs[0].text)


def test_sampling_keeps_the_distribution(served):
    """Where each token falls in its cumulative distribution, by falling probability, is uniform.
    Accepting a drafter's tokens too readily would favour the unlikely ones."""
    llm, heat, places = served.llm, 1.5, []
    before, generator = accepted_and_steps(llm), torch.Generator().manual_seed(0)
    (output,) = generate(llm, [[7]], n=8, max_tokens=50, temperature=heat, seed=0)
    for reply in output.outputs:
        tokens = torch.tensor([7, *reply.token_ids])
        with torch.no_grad():
            shares = (served.model(tokens[None, :-1]).logits[0] / heat).softmax(-1)
        own = shares.gather(1, tokens[1:, None])
        within = own[:, 0] * torch.rand(len(own), generator=generator)
        places.append((shares * (shares > own)).sum(1) + within)
    assert chisquare(torch.cat(places).histc(8, 0, 1)).pvalue > 1e-3
    first, *_, steps = accepted_and_steps(llm) - before
    print(f"{first} of {steps} first drafts accepted")
    # Sharing the target's noise, even a random drafter agrees often, if it has enough candidates.
    if "draft_sample_method" in served.case.speculative and served.case.drafter != drafters.DFlash2:
        assert first > 0.05 * steps


def test_a_drafter_that_lacks_its_head_is_refused(tmp_path):
    """Only a tensor that the checkpoint has gets memory, which shows what it lacks."""
    drafter = drafters.DraftModel(tiny_model("qwen3", tmp_path), tmp_path)
    tensors = {n: t for n, t in drafter.model.state_dict().items() if n != "lm_head.weight"}
    save_file(tensors, drafter.directory / "model.safetensors")
    chosen = {"method": drafter.method, "model": str(drafter.directory)}
    with (
        pytest.raises(ValueError, match=r"the drafter lacks lm_head\.weight\."),
        loaded(tmp_path, speculative_config=chosen | {"num_speculative_tokens": 2}),
    ):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "pages"), [(drafters.DFlash2, 32), (drafters.Eagle3, 18)])
def test_an_int4_hybrid_with_images_and_too_little_cache(kind, pages, tmp_path):
    """The drafter shares a quantized head, and the engine measures its own memory."""
    model, _ = tiny_vision_model("qwen3.5", tmp_path)
    drafter = kind(model.model.language_model, tmp_path)
    chosen = {"method": drafter.method, "model": str(drafter.directory)}
    image = {"prompt": f"Here: {IMAGE}?", "multi_modal_data": {"image": noise(224, 160)}}
    prompts, replies = [image, *random_prompts(100, 60, 50)], []
    options = {"dtype": "float16", "quantization": "sym_int4", "skip_tokenizer_init": False}
    options |= {"max_model_len": LONGEST, "max_num_batched_tokens": 128}
    short = {"kv_cache_memory_bytes": None, "num_gpu_blocks_override": pages}
    drafting = {"speculative_config": chosen | {"num_speculative_tokens": 3}, **short}
    for own in ({"enforce_eager": True}, drafting):
        with engine(tmp_path, **options | own) as llm:
            replies.append(generate(llm, prompts, max_tokens=90, logprobs=2))
            metrics, problems = llm.get_metrics(), llm.collective_rpc(problems_of)
    assert problems == [(None, None, True)]
    assert_same_tokens(replies[1], replies[0])
    assert next(metric.value for metric in metrics if metric.name == "vllm:num_preemptions")


@pytest.mark.slow
def test_a_real_model_accepts_the_drafts_of_its_quantized_copy():
    from vllm import SamplingParams

    chosen = {"method": "draft_model", "model": SMOL, "quantization": "sym_int8", **SAMPLED}
    chat = [{"role": "user", "content": "Explain why the sky is blue."}]
    chosen["num_speculative_tokens"] = 3
    with engine(SMOL, speculative_config=chosen, enforce_eager=True, optimization_level=0) as llm:
        for heat in (0, 0.7):
            before = accepted_and_steps(llm)
            llm.chat(chat, SamplingParams(temperature=heat, seed=0, max_tokens=40, ignore_eos=True))
            *accepted, steps = accepted_and_steps(llm) - before
            assert sum(accepted) > 0.7 * 3 * steps
