"""An MTP head with quantization and with the engine's other features."""

import pytest
import torch

from tests.engine.test_lora_and_pooling import adapter
from tests.engine.test_moe import PeakMemory
from tests.support.checkpoints import vllm_packed, with_separate_experts
from tests.support.drafts import add_head, predictable_model
from tests.support.engines import (
    VOCABULARY,
    assert_same_tokens,
    engine,
    loaded,
    model_runner,
    random_prompts,
)
from tests.support.marks import slow
from tests.support.memory import place
from vllm_arc.config.memory_footprint import footprint
from vllm_arc.ops import quantize, reference

pytestmark = pytest.mark.usefixtures("main_device")


def mtp(drafts=3, **settings):
    return {"speculative_config": {"method": "mtp", "num_speculative_tokens": drafts, **settings}}


def label(layer):
    weights = getattr(layer.quant_method, "weights", None)
    return weights[0].label if weights else "16-bit"


@pytest.mark.parametrize(
    ("options", "tied", "labels"),
    [
        ({"quantization": "sym_int8", **mtp()}, False, ("int8", "int4", "int4")),
        (mtp(draft_lm_head_quantization="fp8"), False, ("16-bit", "fp8", "16-bit")),
        slow(mtp(draft_lm_head_quantization="nvfp4"), True, ("16-bit", "int4", "16-bit")),
        slow({"quantization": "fp8", **mtp()}, True, ("16-bit", "int4", "int4")),
        slow(mtp(), False, ("16-bit", "16-bit", "16-bit")),
        slow(
            {"quantization": "sym_int8", "additional_config": {"quantize_draft": False}, **mtp()},
            False,
            ("int8", "int8", "int8"),
        ),
    ],
)
def test_formats_of_the_heads_and_of_the_drafts_layer(options, tied, labels, tmp_path, monkeypatch):
    monkeypatch.setattr(quantize, "_VALUES_IN_A_PIECE", 200 * 256)  # the last piece is short
    changes = {"mtp_num_hidden_layers": 1, "tie_word_embeddings": tied}
    oracle = predictable_model("qwen3.5", tmp_path, **changes)
    add_head(oracle, tmp_path)
    with loaded(tmp_path, **options) as runner:
        model, draft = runner.model, runner.speculator.model
        assert (label(model.lm_head), label(draft.lm_head), label(draft.model.fc)) == labels
        assert label(draft.model.layers[0].mlp.down_proj) == labels[2]
        assert (draft.lm_head is model.lm_head) == (labels[0] == labels[1])
        assert draft.model.embed_tokens is model.model.embed_tokens

        x, weight = place(torch.randn(2, 256).half()), place(oracle.lm_head.weight.data.half())
        for head, formats in ((model, labels[:1]), (draft, dict.fromkeys(labels[:2]))):
            stored = weight
            for name in (name for name in formats if name != "16-bit"):
                scheme = quantize.SCHEMES[name if name == "fp8" else f"sym_{name}"]
                stored = reference.dequantize(scheme(stored)).half()
            expected = x.float() @ stored.float().T
            error = head.compute_logits(x).float() - expected
            assert expected.shape == (2, VOCABULARY) and error.norm() < 0.005 * expected.norm()


def test_the_draft_never_has_an_embedding_or_a_16_bit_head_of_its_own(tmp_path):
    model = predictable_model("qwen3.5", tmp_path, mtp_num_hidden_layers=1, vocab_size=1 << 14)
    add_head(model, tmp_path)
    peaks, counted = [], []
    for options in ({}, mtp()):
        with PeakMemory(least=0) as memory, loaded(tmp_path, **options) as runner:
            peaks.append(memory.peak)
            counted.append(footprint(runner.vllm_config).weight_bytes)
    head_bytes = 2 * model.lm_head.weight.numel()
    assert 0 < counted[1] - counted[0] <= peaks[1] - peaks[0] < head_bytes


@pytest.mark.parametrize("family", ["qwen3.5", slow("qwen3.5-moe")])
def test_a_16_bit_draft_in_a_quantized_checkpoint_becomes_int4(family, tmp_path):
    model = predictable_model(family, tmp_path, mtp_num_hidden_layers=1)
    keep = "lm_head", "in_proj_a", "in_proj_b"
    with_separate_experts(
        lambda *given: vllm_packed(*given, "gptq_v2", 8, 64, True, keep=keep), model, tmp_path
    )
    add_head(model, tmp_path)
    with loaded(tmp_path, **mtp()) as runner:
        model, draft = runner.model, runner.speculator.model
        assert label(model.lm_head) == "16-bit"
        assert label(model.model.layers[1].self_attn.o_proj) == "int8"
        assert label(draft.lm_head) == label(draft.model.layers[0].self_attn.o_proj) == "int4"
        if "moe" in family:
            experts = draft.model.layers[0].mlp.experts.routed_experts
            assert experts.quant_method.experts.label == "int4"


@pytest.mark.parametrize(
    ("family", "drafts", "options"),
    [
        ("qwen3.5", 3, {"kv_cache_dtype": "fp8", "enable_lora": True, "quantization": "sym_int8"}),
        slow("qwen3.5", 15, {"kv_cache_dtype": "int8_per_token_head"}),
        slow("qwen3.5-moe", 1, {"quantization": "sym_int4"}),
    ],
    ids=["fp8-cache-and-lora", "fifteen-drafts", "experts"],
)
def test_replies_are_those_without_drafts(family, drafts, options, tmp_path, monkeypatch):
    """The later requests also resume from states in the middle of a block."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    monkeypatch.setenv("VLLM_ARC_SELFTEST", "off")
    oracle = predictable_model(family, tmp_path, mtp_num_hidden_layers=1)
    add_head(oracle, tmp_path)
    adapters = [None] * 3
    if "enable_lora" in options:
        adapter(oracle, tmp_path / "lora", 8, ["q_proj", "v_proj", "down_proj"])
        adapters[1] = LoRARequest("lora", 1, str(tmp_path / "lora"))
    shared, *endings = random_prompts(51, 2, 7, 11)
    settings = SamplingParams(temperature=0, max_tokens=20, logprobs=2, ignore_eos=True)

    def serve(llm):
        turns = [shared + ending for ending in endings], [shared + e + e for e in endings]
        return [
            output
            for prompts in turns
            for output in llm.generate(prompts, settings, lora_request=adapters, use_tqdm=False)
        ]

    options = {"dtype": "float16", "block_size": 64, "max_num_seqs": 4, **options}
    with engine(tmp_path, enable_prefix_caching=False, enforce_eager=True, **options) as llm:
        expected = serve(llm)
    caching = {"enable_prefix_caching": True, "prefix_match_unit": 16}
    with engine(tmp_path, **mtp(drafts), **caching, **options) as llm:
        runner = model_runner(llm)
        assert runner.fusion_report.problem is None and runner.cudagraph_manager.drafts
        outputs = serve(llm)
        metrics = {metric.name: metric for metric in llm.get_metrics()}
    assert_same_tokens(outputs, expected)
    for ours, theirs in zip(outputs, expected, strict=True):
        ours, theirs = (output.outputs[0].logprobs[0] for output in (ours, theirs))
        assert all(abs(ours[t].logprob - theirs[t].logprob) < 0.05 for t in ours.keys() & theirs)
    assert all(output.num_cached_tokens % 64 for output in outputs[3:])
    accepted = metrics["vllm:spec_decode_num_accepted_tokens"].value
    assert 0 < accepted < metrics["vllm:spec_decode_num_draft_tokens"].value
