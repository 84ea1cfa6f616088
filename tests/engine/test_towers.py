"""The towers of other families than Qwen3's, and Gemma's image spans, against Transformers."""

import re
from types import SimpleNamespace

import numpy
import pytest
from vllm.config.model import _FLOAT16_NOT_SUPPORTED_MODELS

from tests.support import drafters
from tests.support.checkpoints import linear_layers, vllm_packed
from tests.support.engines import engine, model_runner, quantized_like_the_engine
from tests.support.marks import slow
from tests.support.parity import FP16_ERROR, assert_close_in_bf16, assert_close_in_fp16, errors_of
from tests.support.steady_decode import assert_steady_decode_changes_nothing
from tests.support.towers import FAMILIES, Oracle, ask_about, picture

pytestmark = pytest.mark.usefixtures("main_device")

MODES = {
    "replayed": {},
    "eager": {"enforce_eager": True},
    "int4": {"quantization": "sym_int4"},
    "int4-eager": {"quantization": "sym_int4", "enforce_eager": True},
    "bf16": {"dtype": "bfloat16"},
}
OTHER_MODES = {
    "measured": {"kv_cache_memory_bytes": None},  # profiles the largest image or video
    "transformers": {"model_impl": "transformers"},
    "one-kind-of-page": {"disable_hybrid_kv_cache_manager": True},
}
NAMED = ("gemma3", "gemma4", "mistral3", "qwen2.5-vl", "glimmer")
IN_CI = {"gemma3": "int4-eager", "gemma4": "replayed", "qwen2.5-vl": "eager"}
IN_CI |= {"mistral3": "eager", "glimmer": "eager"}
CASES = [
    (family, mode) if IN_CI.get(family) == mode else slow(family, mode)
    for family in FAMILIES
    for mode in (MODES if family in NAMED else ["replayed"])
]
CASES += [slow(family, "measured") for family in ("gemma4", "glimmer")]
CASES += [
    slow("gemma3", "transformers"),
    slow("gemma4", "transformers"),
    slow("gemma4", "one-kind-of-page"),
]


@pytest.fixture(autouse=True)
def gemma_in_fp16(monkeypatch):
    """vLLM refuses it because the real checkpoints overflow, which a tiny one does not."""
    for name in ("gemma3", "gemma3_text"):
        monkeypatch.delitem(_FLOAT16_NOT_SUPPORTED_MODELS, name)


def serving(directory, **options):
    """A step is short enough to cut every prompt with two images, and all prefills are replayed."""
    sizes = {"prefill_cudagraph_capture_token_sizes": [96], "max_cudagraph_capture_size": 96}
    defaults = {"dtype": "float16", "max_num_batched_tokens": 96, "max_num_seqs": 4}
    if not options.get("enforce_eager"):
        defaults["compilation_config"] = sizes
    return engine(directory, skip_tokenizer_init=False, **defaults | options)


def conversations(oracle, image):
    return [
        oracle.prompt(f"Here is {image}, which shows", [picture(224, 160)]),
        oracle.prompt("Only text, of more than a window's length"),
        oracle.prompt(
            f"{'Compare, ' * 8}{image} with {image}.", [picture(56, 140), picture(150, 150)]
        ),
    ]


def assert_a_causal_mask_would_fail(replies, oracle):
    oracle.marks_images = False
    assert errors_of(replies, oracle).mean > 3 * FP16_ERROR
    oracle.marks_images = True


@pytest.mark.parametrize(("family", "mode"), CASES)
def test_images_beside_text(family, mode, tmp_path):
    oracle = Oracle(family, tmp_path)
    with serving(tmp_path, **(MODES | OTHER_MODES)[mode]) as llm:
        runner = model_runner(llm)
        replies, _ = ask_about(llm, conversations(oracle, FAMILIES[family].image))
        report = "\n".join(runner.kernel_report.lines())
        assert bool(re.search("(tower|vision) attention x2", report)) == ("unified" not in family)
        assert "after all" not in report
        if "eager" not in mode:
            assert runner.fusion_report.problem is None and runner.cudagraph_manager.kind
    if "int4" in mode:
        quantized_like_the_engine(oracle.model, "sym_int4")
    (assert_close_in_bf16 if mode == "bf16" else assert_close_in_fp16)(replies, oracle)
    if family in ("gemma3", "gemma4", "gemma4-unified"):
        assert_a_causal_mask_would_fail(replies, oracle)


@pytest.mark.parametrize("family", ["gemma3", slow("gemma4")])
def test_spans_under_chunked_prefill_and_prefix_caching(family, tmp_path):
    oracle, image, photo = Oracle(family, tmp_path), FAMILIES[family].image, picture(224, 160)
    # The first step would end within the image, and so does the last whole page of the prefix.
    first, second = (oracle.prompt(f"{'Look ' * 10}{image}{end}", [photo]) for end in ("!", "?!"))
    other = oracle.prompt(f"{'Look ' * 10}{image}?.", [picture(224, 160)])
    with serving(tmp_path, block_size=16, max_num_batched_tokens=80) as llm:
        whole, _ = ask_about(llm, [first])
        cached, (output,) = ask_about(llm, [second], prompt_logprobs=None)
        token = llm.model_config.hf_config.image_token_id
        assert output.prompt_token_ids[output.num_cached_tokens - 1 :][:3] == [token] * 3
        # Only the text before another image can be reused.
        again, (output,) = ask_about(llm, [other], prompt_logprobs=None)
        assert token not in output.prompt_token_ids[: output.num_cached_tokens]
        assert_steady_decode_changes_nothing(llm, lambda _: ask_about(llm, [first, second])[1])
    for replies in (whole, cached):
        assert_close_in_fp16(replies, oracle)
        assert_a_causal_mask_would_fail(replies, oracle)
    assert_close_in_fp16(again, oracle)


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.video])
def test_a_video(family, tmp_path):
    """Each of Gemma 4's frames is a span, and a step holds only one of them."""
    oracle = Oracle(family, tmp_path)
    # After a video that is longer than it is wide, Qwen2.5-VL's positions differ in Transformers.
    frames = numpy.stack([picture(168, 112) for _ in range(4)])
    about = {"fps": 2.0, "duration": 2.0, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3]}
    prompt = oracle.prompt(f"Watch {FAMILIES[family].video}.", video=(frames, about))
    with serving(tmp_path, enforce_eager=True) as llm:
        replies, _ = ask_about(llm, [prompt])
    assert_close_in_fp16(replies, oracle)
    if family == "gemma4":
        assert_a_causal_mask_would_fail(replies, oracle)


@pytest.mark.slow
def test_spans_with_drafts(tmp_path):
    oracle, photo = Oracle("gemma4", tmp_path), picture(224, 160)
    text = SimpleNamespace(config=oracle.model.config.text_config, model=SimpleNamespace(layers=[]))
    text.save_pretrained = lambda _: None
    drafter = drafters.Gemma4Assistant(text, tmp_path)
    chosen = {"method": "mtp", "model": str(drafter.directory), "num_speculative_tokens": 7}
    first, second = (oracle.prompt(f"Look<|image|>{end}", [photo]) for end in ("!", "?"))
    with serving(tmp_path, speculative_config=chosen, block_size=16) as llm:
        whole, _ = ask_about(llm, [first], new_tokens=12)
        cached, (output,) = ask_about(llm, [second], prompt_logprobs=None)
        assert output.num_cached_tokens and model_runner(llm).cudagraph_manager.kind
    for replies in (whole, cached):
        assert_close_in_fp16(replies, oracle)


@pytest.mark.slow
def test_a_quantized_checkpoint_with_a_16_bit_tower(tmp_path):
    oracle = Oracle("gemma3", tmp_path)
    tree = SimpleNamespace(
        named_modules=lambda: (
            (f"language_model.model.{name}", layer)
            for name, layer in linear_layers(oracle.model.get_decoder())
        )
    )
    vllm_packed(tree, tmp_path, "gptq", 4, 64, True)
    with serving(tmp_path, enforce_eager=True) as llm:
        replies, _ = ask_about(llm, conversations(oracle, "<boi>"))
    assert_close_in_fp16(replies, oracle)
