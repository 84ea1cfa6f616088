"""What a model's vision tower takes in memory, and how its images are made smaller."""

import copy
import json
import math
from typing import Any

import torch
from vllm.config import ModelConfig
from vllm.logger import init_logger

from vllm_arc.config import modalities

logger = init_logger(f"vllm.{__name__}")

_SMALL_IMAGE_TOKENS = 2048


def skeleton(model: ModelConfig) -> tuple[Any, int]:
    """Returns Transformers' language model with its head, on the meta device, and the number of
    parameters in the tower and the projector that are loaded beside it."""
    import transformers

    has_images = type(model.hf_config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if has_images and model.hf_config is not model.hf_text_config:
        kind, config = transformers.AutoModelForImageTextToText, model.hf_config
    elif model.is_encoder_decoder:
        kind, config = transformers.AutoModelForSpeechSeq2Seq, model.hf_config
    elif model.attn_type == "encoder_only":
        kind, config = transformers.AutoModel, model.hf_text_config
    else:
        kind, config = transformers.AutoModelForCausalLM, model.hf_text_config
    with torch.device("meta"):
        whole = kind.from_config(copy.deepcopy(config), trust_remote_code=False)
    body, decoder, tower = whole.base_model, whole.get_decoder(), 0
    if config is model.hf_text_config or decoder not in body.children():
        return whole, 0
    for name, part in list(body.named_children()):
        if part not in (decoder, whole.get_output_embeddings()):
            delattr(body, name)
            tower += 0 if "audio" in name else sum(p.numel() for p in part.parameters())
    return whole, tower if modalities.accepted(model) else 0


def _smaller(model: ModelConfig) -> dict[str, Any]:
    """Returns the processor's option that limits an image to _SMALL_IMAGE_TOKENS, if it allows
    more. Its saved settings show which option it has. Many have a fixed size, and none."""
    saved, config = model.hf_image_processor_config, model.hf_config
    if saved.get("max_image_tokens", 0) > _SMALL_IMAGE_TOKENS:
        return {"max_image_tokens": _SMALL_IMAGE_TOKENS}
    vision, size = getattr(config, "vision_config", None), saved.get("size")
    merged = getattr(vision, "spatial_merge_size", None) or getattr(config, "spatial_merge_size", 0)
    if not merged or not isinstance(patch := getattr(vision, "patch_size", None), int):
        return {}
    side, size = merged * patch, size if isinstance(size, dict) else {}  # of a token, in pixels
    if size.keys() == {"longest_edge"}:
        edge = math.isqrt(_SMALL_IMAGE_TOKENS) * side
        return {"size": {"longest_edge": edge}} if size["longest_edge"] > edge else {}
    # Beside a shortest_edge, the longest_edge is an area.
    pixels = _SMALL_IMAGE_TOKENS * side * side
    allowed = saved.get("max_pixels") or size.get("longest_edge", 0)
    return {"max_pixels": pixels} if allowed > pixels else {}


def scale_down(model: ModelConfig) -> None:
    """Makes the model's processor scale large images down, to save their activations' memory."""
    if options := _smaller(model):
        model.multimodal_config.mm_processor_kwargs = options
        logger.info(
            "Memory is short, so images are scaled down as by --mm-processor-kwargs '%s'.",
            json.dumps(options),
        )
