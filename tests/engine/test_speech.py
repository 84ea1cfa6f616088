"""A random Whisper against Transformers: the encoder, cross-attention and the replayed decode."""

from unittest import mock

import pytest
import torch
import transformers
from vllm import EngineArgs
from vllm.exceptions import VLLMValidationError

from tests.support.engines import engine, generate, model_runner, quantized_like_the_engine
from tests.support.marks import slow
from tests.support.parity import (
    FP16_ERROR,
    Reply,
    assert_close_in_bf16,
    assert_close_in_fp16,
    errors,
)
from tests.support.speech import RATE, Listening, chirp, tiny_whisper
from vllm_arc.worker.steady_decode import SteadyDecode

pytestmark = pytest.mark.usefixtures("main_device")

PROMPT_LENGTHS, NEW_TOKENS = (1, 4, 19, 2, 70), 20
OPTIONS = {"skip_tokenizer_init": False, "max_model_len": None, "max_num_seqs": 4}


def transcribe(llm):
    generator = torch.Generator().manual_seed(0)
    prompts = [
        {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (chirp(seed), RATE)}},
            "decoder_prompt": [
                257,
                *torch.randint(256, [length - 1], generator=generator).tolist(),
            ],
        }
        for seed, length in enumerate(PROMPT_LENGTHS)
    ]
    outputs = generate(llm, prompts, max_tokens=NEW_TOKENS, logprobs=5, prompt_logprobs=5)
    return [Reply.of(output, NEW_TOKENS) for output in outputs]


def assert_each_heard_its_own_sound(replies, model, extractor, check=assert_close_in_fp16):
    for seed, reply in enumerate(replies):
        check([reply], Listening(model, extractor, chirp(seed)))
        assert errors([reply], Listening(model, extractor, chirp(seed + 1))).mean > 2 * FP16_ERROR


@pytest.mark.parametrize(
    ("dtype", "quantization", "eager"),
    [
        ("float16", "sym_int4", False),
        slow("float16", "sym_int4", True),
        slow("float16", None, False),
        slow("bfloat16", None, True),
    ],
)
def test_parity(dtype, quantization, eager, tmp_path):
    model, extractor = tiny_whisper(tmp_path)
    if quantization:
        quantized_like_the_engine(model.model.decoder, quantization)
    options = OPTIONS | {"dtype": dtype, "quantization": quantization, "enforce_eager": eager}
    steady = mock.patch.object(
        SteadyDecode, "execute", autospec=True, side_effect=SteadyDecode.execute
    )
    with engine(tmp_path, **options) as llm:
        runner = model_runner(llm)
        served = {line.partition(":")[0] for line in runner.kernel_report.lines()}
        assert {"attention x3", "cross-attention x3"} <= served
        assert eager or (runner.fusion_report.problem is None and runner.cudagraph_manager.kind)
        with steady as steps:
            replies = transcribe(llm)
        assert steps.called != eager
        with pytest.raises(VLLMValidationError, match="the request has none"):
            generate(llm, ["a"])
    check = assert_close_in_bf16 if dtype == "bfloat16" else assert_close_in_fp16
    assert_each_heard_its_own_sound(replies, model, extractor, check)


@pytest.mark.slow
def test_a_preempted_request_is_encoded_again(tmp_path):
    model, extractor = tiny_whisper(tmp_path)
    # A request takes 7 pages for the encoder's outputs, and 1 to 6 for its own tokens.
    sizes = {"block_size": 16, "num_gpu_blocks_override": 26, "max_num_batched_tokens": 256}
    with engine(tmp_path, dtype="float16", **OPTIONS | sizes) as llm:
        replies = transcribe(llm)
        counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    assert counts["vllm:num_preemptions"]
    assert_each_heard_its_own_sound(replies, model, extractor)


@pytest.mark.slow
def test_the_encoders_outputs_in_a_quantized_cache(tmp_path):
    model, extractor = tiny_whisper(tmp_path)
    with engine(tmp_path, dtype="float16", kv_cache_dtype="int8_per_token_head", **OPTIONS) as llm:
        replies = transcribe(llm)
    for seed, reply in enumerate(replies):
        own, other = (Listening(model, extractor, chirp(seed + i)) for i in range(2))
        assert errors([reply], own).mean < 2 * FP16_ERROR < errors([reply], other).mean


def configure(directory, kind="Whisper", **options):
    config = getattr(transformers, f"{kind}Config")()
    config.architectures = [f"{kind}ForConditionalGeneration"]
    config.save_pretrained(directory)
    return EngineArgs(str(directory), **options).create_engine_config()


def test_a_step_holds_one_clip_however_few_the_requests(tmp_path):
    assert configure(tmp_path, max_num_seqs=1).scheduler_config.max_num_batched_tokens == 1500


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"enable_lora": True}, "LoRA adapters on an encoder-decoder model"),
        ({"language_model_only": True}, "without its encoder's input"),
        ({"hf_overrides": {"max_source_positions": 100}}, "a prompt may be longer"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative"),
        ({"kind": "T5"}, "T5ForConditionalGeneration"),
        ({"kind": "Bart"}, "BartForConditionalGeneration"),
        slow({"kind": "Canary"}, "CanaryForConditionalGeneration"),
    ],
)
def test_refusals(options, named, tmp_path):
    with pytest.raises(ValueError, match=f"vllm-arc does not serve .*{named}"):
        configure(tmp_path, **options)
