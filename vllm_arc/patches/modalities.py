"""Patches the engine so that a request for a modality that is not served is refused clearly."""

import functools
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.multimodal.processing import BaseProcessingInfo
from vllm.v1.engine.core import EngineCore

from vllm_arc.config import modalities


def _say_why_audio_is_refused() -> None:
    """Replaces vLLM's advice to raise --limit-mm-per-prompt, which would not help."""
    original = BaseProcessingInfo.validate_num_items

    @functools.wraps(original)
    def validate_num_items(info: Any, modality: str, num_items: int) -> None:
        if modality == "audio" and num_items and not info.ctx.model_config.is_encoder_decoder:
            raise VLLMValidationError(f"{modalities.NO_AUDIO}.", parameter=modality)
        original(info, modality, num_items)

    BaseProcessingInfo.validate_num_items = validate_num_items


def _tell_the_scheduler_what_the_workers_left_out() -> None:
    """Copies the modalities that the workers have switched off to the engine core's config.

    Workers may be other processes, and vLLM has no hook between their start and the scheduler's.
    """
    original = EngineCore._initialize_kv_caches

    @functools.wraps(original)
    def initialize_kv_caches(core: Any, vllm_config: Any) -> Any:
        if vllm_config.model_config.is_multimodal_model:
            for modality in core.collective_rpc("unserved_modalities")[0]:
                modalities.switch_off(vllm_config.model_config, modality)
        return original(core, vllm_config)

    EngineCore._initialize_kv_caches = initialize_kv_caches


@functools.cache
def apply() -> None:
    """Applies every patch of this module, once per process."""
    _say_why_audio_is_refused()
    _tell_the_scheduler_what_the_workers_left_out()
