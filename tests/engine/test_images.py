"""Image input, against Transformers in float32."""

import pytest
import torch
from PIL import Image

from tests.support.engines import (
    engine,
    generate,
    model_runner,
    random_prompts,
)
from tests.support.images import IDS, IMAGE, VIDEO, tiny_vision_model
from tests.support.marks import slow
from tests.support.parity import FP16_ERROR, FP16_WORST, assert_parity
from tests.support.steady_decode import assert_steady_decode_changes_nothing

pytestmark = pytest.mark.usefixtures("main_device")


def noise(width, height):
    return Image.fromarray(torch.randint(256, (height, width, 3), dtype=torch.uint8).numpy())


@pytest.mark.parametrize("family", ["qwen3.5", slow("qwen3.5-moe"), "qwen3-vl"])
def test_images_beside_text(family, tmp_path):
    oracle, processor = tiny_vision_model(family, tmp_path)
    requests = [
        (f"Here: {IMAGE}?", [noise(224, 160)]),
        ("Only text", None),
        (f"{IMAGE} and {IMAGE} differ", [noise(32, 96), noise(200, 250)]),
        (f"{IMAGE}!", [noise(64, 64)]),  # alone, so that its prefill is replayed
    ]
    prompts = [
        {"prompt": text, "multi_modal_data": {"image": images} if images else {}}
        for text, images in requests
    ]
    with engine(
        tmp_path,
        dtype="float16",
        skip_tokenizer_init=False,
        max_num_batched_tokens=64,
        kv_cache_memory_bytes=None,
    ) as llm:
        runner = model_runner(llm)
        assert runner.fusion_report.problem is None and runner.cudagraph_manager.problem is None
        assert any(line.startswith("vision attention x2") for line in runner.kernel_report.lines())
        settings = {"max_tokens": 8, "logprobs": 5, "logit_bias": dict.fromkeys(IDS.values(), -100)}
        outputs = generate(llm, prompts[:-1], **settings) + generate(llm, prompts[-1:], **settings)
        assert_steady_decode_changes_nothing(llm, lambda _: generate(llm, prompts[:2], **settings))
    for (text, images), output in zip(requests, outputs, strict=True):
        reply, inputs = output.outputs[0], processor(images, [text], return_tensors="pt")
        assert inputs.pop("input_ids")[0].tolist() == output.prompt_token_ids
        ids = torch.tensor([[*output.prompt_token_ids, *reply.token_ids]])
        del inputs["attention_mask"]
        inputs["mm_token_type_ids"] = (ids == IDS["image"]).int()
        with torch.no_grad():
            oracle.model.rope_deltas = None
            truth = oracle(ids, **inputs).logits[0, -9:-1].log_softmax(-1)
        errors = [
            abs(v.logprob - row[token])
            for row, ranks in zip(truth, reply.logprobs, strict=True)
            for token, v in ranks.items()
        ]
        assert reply.finish_reason == "length" and all(error <= FP16_WORST for error in errors)
        assert sum(errors) / len(errors) <= FP16_ERROR


def test_text_only_serving_loads_no_tower(tmp_path):
    oracle, _ = tiny_vision_model("qwen3.5", tmp_path)
    with engine(tmp_path, dtype="float16", language_model_only=True) as llm:
        runner = model_runner(llm)
        assert not [name for name, _ in runner.get_model().named_parameters() if "visual" in name]
        assert not [line for line in runner.kernel_report.lines() if "vision" in line.lower()]
        assert_parity(llm, oracle, random_prompts(3, 40))


@pytest.mark.slow
def test_a_video(tmp_path):
    oracle, processor = tiny_vision_model("qwen3.5", tmp_path)
    frames, text = torch.randint(256, (4, 64, 96, 3), dtype=torch.uint8).numpy(), f"A {VIDEO}?"
    about = {"fps": 2.0, "duration": 2.0, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3]}
    video = frames, {**about, "do_sample_frames": False}
    with engine(tmp_path, dtype="float16", skip_tokenizer_init=False) as llm:
        prompt = {"prompt": text, "multi_modal_data": {"video": video}}
        (output,) = generate(llm, [prompt], max_tokens=1, logprobs=20)
    settings = {"video_metadata": [about], "do_sample_frames": False, "return_tensors": "pt"}
    inputs = processor(text=[text], videos=[frames], **settings)
    assert inputs["input_ids"][0].tolist() == output.prompt_token_ids
    inputs["mm_token_type_ids"] = 2 * (inputs["input_ids"] == IDS["video"]).int()
    with torch.no_grad():
        truth = oracle(**inputs).logits[0, -1].log_softmax(-1)
    errors = [abs(v.logprob - truth[token]) for token, v in output.outputs[0].logprobs[0].items()]
    assert sum(errors) / len(errors) <= FP16_ERROR
