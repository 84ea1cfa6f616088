"""Decides which kinds of input a multimodal model takes, and how its image spans are scheduled."""

from dataclasses import replace

from vllm.config import ModelConfig, VllmConfig
from vllm.config.multimodal import AudioDummyOptions, ImageDummyOptions, VideoDummyOptions
from vllm.logger import init_logger
from vllm.multimodal import MULTIMODAL_REGISTRY

logger = init_logger(f"vllm.{__name__}")

NO_AUDIO = "vllm-arc serves audio only for speech-to-text models with an encoder, such as Whisper"
_OPTIONS = {"audio": AudioDummyOptions, "video": VideoDummyOptions}


def accepted(model: ModelConfig) -> list[str]:
    """Returns the modalities that the model has an encoder for, unless their limit is 0."""
    if not model.supports_multimodal_inputs:
        return []
    known = MULTIMODAL_REGISTRY.get_processing_info(model).supported_mm_limits
    return [name for name in known if model.multimodal_config.get_limit_per_prompt(name)]


def switch_off(model: ModelConfig, modality: str) -> None:
    """Sets the modality's limit to 0. vLLM does not load a tower that has no modality left."""
    limits = model.multimodal_config.limit_per_prompt
    options = limits.get(modality) or _OPTIONS.get(modality, ImageDummyOptions)()
    limits[modality] = replace(options, count=0, allow_embeds=False)


def apply(model: ModelConfig) -> None:
    """Switches off the audio of a decoder model, and keeps image spans bidirectional."""
    if not model.is_encoder_decoder and "audio" in accepted(model):
        logger.warning("The model starts without audio input, because %s.", NO_AUDIO)
        switch_off(model, "audio")
    if model.is_mm_prefix_lm:
        # Without this, vLLM makes a span causal if it is longer than the sliding window.
        model.hf_text_config.mm_prefix_clamp_sliding_window = True


def keep_spans_whole(config: VllmConfig) -> None:
    """Keeps a scheduler of the user's from ending a step within an image. Ours needs no telling."""
    model, scheduling = config.model_config, config.scheduler_config
    if model and model.is_mm_prefix_lm and "vllm_arc." not in str(scheduling.scheduler_cls):
        scheduling.disable_chunked_mm_input = True
