"""Adapters, drafts, images and MLA under tensor parallelism."""

import pytest

from tests.engine import test_expert_lora as experts
from tests.engine.test_images import noise
from tests.engine.test_lora_and_pooling import adapter
from tests.engine.test_speculation import OPTIONS, mixed_requests
from tests.engine.test_towers import conversations
from tests.support.checkpoints import with_separate_experts
from tests.support.drafts import add_head, predictable_model
from tests.support.engines import (
    assert_same_tokens,
    engine,
    generate,
    quantized_like_the_engine,
    random_prompts,
    tiny_model,
)
from tests.support.images import IMAGE, tiny_processor, tiny_vision_model
from tests.support.parity import FP16_ERROR, Reply, assert_close_in_bf16, assert_close_in_fp16
from tests.support.towers import Oracle, ask_about

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("main_device")]


@pytest.fixture(autouse=True)
def no_selftest(monkeypatch):
    monkeypatch.setenv("VLLM_ARC_SELFTEST", "off")
    monkeypatch.setenv("VLLM_ARC_COLLECTIVES", "kernels")


def test_adapters(tmp_path):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    base = tiny_model("qwen3", tmp_path)
    targets = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]
    oracles = [base, adapter(base, tmp_path / "lora", 8, targets)]
    options = {"enable_lora": True, "enable_lora_embedding_modules": True}
    with engine(tmp_path, dtype="float16", tensor_parallel_size=2, **options) as llm:
        outputs = llm.generate(
            [{"prompt_token_ids": prompt} for prompt in random_prompts(70, 9)],
            SamplingParams(temperature=0, max_tokens=8, logprobs=5, ignore_eos=True),
            lora_request=[None, LoRARequest("lora", 1, str(tmp_path / "lora"))],
        )
    for oracle, output in zip(oracles, outputs, strict=True):
        assert_close_in_fp16([Reply.of(output, 8)], oracle)


@pytest.mark.parametrize(("family", "by_experts"), [("gpt-oss", False), ("qwen3-moe", True)])
def test_adapters_on_experts(family, by_experts, tmp_path):
    oracles = experts.three_adapters(tiny_model(family, tmp_path), tmp_path)
    options = {"max_loras": 3, "enforce_eager": True, "enable_expert_parallel": by_experts}
    with engine(tmp_path, tensor_parallel_size=2, **options | experts.OPTIONS) as llm:
        experts.assert_each_matches(llm, oracles)


@pytest.mark.parametrize("quantization", [None, "sym_int8"])
def test_drafts(quantization, tmp_path):
    add_head(predictable_model("qwen3.5", tmp_path, mtp_num_hidden_layers=1), tmp_path)
    tiny_processor().tokenizer.save_pretrained(tmp_path)
    drafts = {"method": "mtp", "num_speculative_tokens": 3}
    options = {"quantization": quantization, **OPTIONS}
    with engine(tmp_path, tensor_parallel_size=2, speculative_config=drafts, **options) as llm:
        ours = mixed_requests(llm)
        metrics = {metric.name: metric for metric in llm.get_metrics()}
    assert metrics["vllm:spec_decode_num_accepted_tokens"].value > 0
    with engine(tmp_path, enforce_eager=True, **options) as llm:
        assert_same_tokens(ours, mixed_requests(llm))


def test_images(tmp_path):
    tiny_vision_model("qwen3.5", tmp_path)
    prompts, replies = [{"prompt": IMAGE, "multi_modal_data": {"image": noise(224, 160)}}], []
    for options in ({"tensor_parallel_size": 2}, {"enforce_eager": True}):
        with engine(tmp_path, dtype="float16", skip_tokenizer_init=False, **options) as llm:
            replies.append(generate(llm, prompts, max_tokens=8, logprobs=5))
    assert_same_tokens(*replies)
    ours, theirs = (outputs[0].outputs[0].logprobs[0] for outputs in replies)
    assert all(abs(ours[t].logprob - theirs[t].logprob) <= FP16_ERROR for t in ours.keys() & theirs)


def test_decompressed_mla_after_a_prefix_hit_and_an_int8_head(tmp_path):
    model = tiny_model("deepseek-v2", tmp_path)
    oracle = with_separate_experts(
        lambda tree, _: quantized_like_the_engine(tree, "sym_int8"), model, tmp_path
    )
    (tokens,) = random_prompts(400)
    options = {"quantization": "sym_int8", "tensor_parallel_size": 2, "enforce_eager": True}
    with engine(tmp_path, dtype="float16", **options) as llm:
        outputs = [generate(llm, [tokens[:n]], max_tokens=8, logprobs=5)[0] for n in (200, 400)]
    assert outputs[1].num_cached_tokens >= 128
    assert_close_in_fp16([Reply.of(output, 8) for output in outputs], oracle)


def test_image_spans_and_a_split_tower(tmp_path):
    oracle = Oracle("gemma3", tmp_path)
    with engine(
        tmp_path, skip_tokenizer_init=False, tensor_parallel_size=2, dtype="bfloat16"
    ) as llm:
        replies, _ = ask_about(llm, conversations(oracle, "<boi>"))
    assert_close_in_bf16(replies, oracle)
