"""What a multimodal model starts without, how that is refused, and what its tower is counted as."""

import base64
import io
import logging
import wave

import numpy
import openai
import pytest
import torch
import transformers
from vllm import EngineArgs
from vllm.exceptions import VLLMValidationError
from vllm.model_executor.models.pixtral import PixtralHFAttention
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.processing import BaseProcessingInfo

from tests.engine.test_towers import serving
from tests.support import servers
from tests.support.engines import generate, model_runner
from tests.support.marks import slow
from tests.support.parity import assert_close_in_fp16
from tests.support.towers import FAMILIES, Oracle, ask_about, picture
from vllm_arc import scheduler
from vllm_arc.config import modalities, sizing
from vllm_arc.config.memory_footprint import footprint
from vllm_arc.worker import tower_trial

pytestmark = pytest.mark.usefixtures("main_device")


@pytest.fixture
def log(caplog, monkeypatch):
    """Gets these modules' records directly, since an engine's start resets vLLM's handlers."""
    for module in (modalities, scheduler, tower_trial):
        monkeypatch.setattr(module.logger, "handle", caplog.handler.handle)
        monkeypatch.setattr(module.logger, "isEnabledFor", lambda level: level >= logging.INFO)
    return caplog


def test_a_tower_that_needs_cuda_is_left_out(tmp_path, monkeypatch, log):
    oracle = Oracle("mistral3", tmp_path)
    monkeypatch.setattr(PixtralHFAttention, "forward", lambda *_, **__: torch.ops._C.absent())
    text, image = oracle.prompt("Only text"), oracle.prompt("[IMG]", [picture(56, 56)])
    with serving(tmp_path, enforce_eager=True) as llm:
        assert "starts without image input" in log.text and "'absent'" in log.text
        names = dict(model_runner(llm).get_model().named_parameters())
        assert not [name for name in names if not name.startswith("language_model.")]
        with pytest.raises(VLLMValidationError, match="At most 0 image"):
            generate(llm, [image])
        # A server's front end is another process, which does not know, so the scheduler refuses.
        monkeypatch.setattr(BaseProcessingInfo, "validate_num_items", lambda *_: None)
        (refused,) = generate(llm, [image], max_tokens=1)
        assert refused.outputs[0].finish_reason == "error"
        assert "started without image input" in log.text
        assert_close_in_fp16(ask_about(llm, [text])[0], oracle)


def test_audio_is_left_out_and_the_log_names_what_torch_runs(tmp_path, log):
    oracle = Oracle("gemma4-small", tmp_path)
    sound = {"prompt": "<|audio|>", "multi_modal_data": {"audio": (numpy.zeros(1600), 16000)}}
    with serving(tmp_path, enforce_eager=True, limit_mm_per_prompt={"audio": 1}) as llm:
        assert "starts without audio input" in log.text
        line = next(line for line in log.messages if "encodes image input" in line)
        assert "gelu" in line and "attention" not in line and "pow" not in line
        names = dict(model_runner(llm).get_model().named_parameters())
        assert not [name for name in names if "audio" in name]
        with pytest.raises(VLLMValidationError, match="serves audio only for speech-to-text"):
            generate(llm, [sound])
        replies, _ = ask_about(llm, [oracle.prompt("<|image|>?", [picture(99, 60)])])
    assert_close_in_fp16(replies, oracle)


def test_a_span_that_no_step_can_hold_fails_alone(tmp_path, log):
    oracle = Oracle("gemma4", tmp_path)
    prompts = [oracle.prompt("A <|image|>", [picture(224, 160)]), oracle.prompt("Only text")]
    with serving(tmp_path, enforce_eager=True, max_num_batched_tokens=48) as llm:
        refused, served = generate(llm, prompts, max_tokens=2)
    assert (
        "a larger --max-num-batched-tokens" in log.text
        and refused.outputs[0].finish_reason == "error"
    )
    assert served.outputs[0].finish_reason == "length"


@pytest.mark.slow
def test_the_server_answers_what_it_cannot_take_with_a_400(tmp_path):
    config = Oracle("gemma4", tmp_path).model.config
    config.audio_config = transformers.Gemma4AudioConfig()  # its weights are never looked for
    config.save_pretrained(tmp_path)
    template = "{{ messages[0].content }}"
    flags = ["--enforce-eager", "--max-num-batched-tokens=96", "--max-num-seqs=4"]
    flags += ["--kv-cache-memory-bytes=64M", f"--chat-template={template}"]
    flags += ["--trust-request-mm-kwargs"]
    picture(224, 160).save(png := io.BytesIO(), "PNG")
    with wave.open(wav := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(bytes(3200))
    png, wav = (base64.b64encode(file.getvalue()).decode() for file in (png, wav))
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}"}}
    audio = {"type": "input_audio", "input_audio": {"data": wav, "format": "wav"}}
    with servers.serving(tmp_path, tmp_path / "log", *flags) as server:
        client = openai.OpenAI(base_url=f"{server.await_health().url}/v1", api_key="none")

        def chat(part, **more):
            messages = [{"role": "user", "content": [part]}]
            return client.chat.completions.create(
                model=str(tmp_path), messages=messages, max_tokens=2, extra_body=more
            )

        with pytest.raises(openai.BadRequestError, match="serves audio only"):
            chat(audio)
        with pytest.raises(openai.BadRequestError, match="attend to each other"):
            chat(image, mm_processor_kwargs={"max_soft_tokens": 140})
        assert chat(image).usage.prompt_tokens == 9 * 7 + 2  # with its two marks


@pytest.mark.parametrize(
    "family", [name if name in ("gemma4-small", "qwen2.5-vl") else slow(name) for name in FAMILIES]
)
def test_the_footprint_counts_towers_in_16_bits_and_no_audio(family, tmp_path):
    model = Oracle(family, tmp_path).model
    everything = sum(p.numel() for name, p in model.named_parameters() if "audio" not in name)
    text = {*model.get_decoder().parameters(), model.lm_head.weight}

    def weight_bytes(**options):
        config = EngineArgs(str(tmp_path), dtype="bfloat16", **options).create_engine_config()
        return footprint(config).weight_bytes

    assert weight_bytes() == 2 * everything
    int4 = {"quantization": "sym_int4"}
    tower = weight_bytes(**int4) - weight_bytes(**int4, language_model_only=True)
    assert tower == 2 * (everything - sum(p.numel() for p in text))


LARGE = {
    "mistral3": ({"size": {"longest_edge": 1540}}, {"size": {"longest_edge": 1260}}),
    "glimmer": ({"max_image_tokens": 4096}, {"max_image_tokens": 2048}),
    "qwen2.5-vl": (
        {"size": {"shortest_edge": 3136, "longest_edge": 12845056}},
        {"max_pixels": 2048 * 28 * 28},
    ),
    "gemma4": ({}, None),
}


@pytest.mark.parametrize("family", [name if name == "mistral3" else slow(name) for name in LARGE])
def test_images_are_scaled_down_when_memory_is_short(family, tmp_path):
    Oracle(family, tmp_path)
    real, expected = LARGE[family]
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    vars(processor.image_processor).update(real)
    processor.save_pretrained(tmp_path)
    config = EngineArgs(str(tmp_path), max_model_len=512).create_engine_config()
    config.model_config.multimodal_config.mm_processor_kwargs = None
    sizing.fit_defaults(config, 2 << 30)
    assert config.model_config.multimodal_config.mm_processor_kwargs == expected
    processor = MULTIMODAL_REGISTRY.create_processor(config.model_config)
    photo = processor.info.parse_mm_data({"image": picture(3000, 3000)})
    (place,) = processor(FAMILIES[family].image, photo)["mm_placeholders"]["image"]
    assert (1900 if expected else 0) < place.get_num_embeds() <= 2048


def test_paligemma_is_refused(tmp_path):
    transformers.PaliGemmaConfig(
        architectures=["PaliGemmaForConditionalGeneration"]
    ).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="does not serve PaliGemma"):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True).create_engine_config()
