"""Rewrites the settings of a checkpoint's config that vLLM would ignore or misread."""

import math
from collections.abc import Iterator
from typing import Any

from vllm.config import ModelConfig
from vllm.logger import init_logger

from vllm_arc.config import implied_settings

logger = init_logger(f"vllm.{__name__}")


def _rope_parameters(text_config: Any) -> Iterator[dict[str, Any]]:
    """Yields the model's RoPE parameters: one set, or one for each kind of layer."""
    given = getattr(text_config, "rope_parameters", None) or {}
    nested = [value for value in given.values() if isinstance(value, dict)]
    yield from nested or [given]


def _scale_queries_by_position(text_config: Any, rope: dict[str, Any]) -> None:
    """Copies Ministral 3's query scaling from its RoPE parameters to the key that vLLM reads."""
    beta = rope.get("llama_4_scaling_beta")
    if beta and getattr(text_config, "llama_4_scaling", None) is None:
        length = rope.get("original_max_position_embeddings", text_config.max_position_embeddings)
        text_config.llama_4_scaling = {"beta": beta, "original_max_position_embeddings": length}


def _fix_dynamic_ntk(model: ModelConfig, rope: dict[str, Any]) -> None:
    """Replaces dynamic NTK scaling by plain RoPE with a fixed base.

    Dynamic NTK changes the base as a sequence outgrows the trained length. In a batch, one long
    request would change it for all the others, and for keys that are cached already. So the base is
    fixed at what the longest request needs, and by default that is the trained length.
    """
    if rope.get("rope_type") != "dynamic" or "alpha" in rope or model.runner_type != "generate":
        return
    text = model.hf_text_config
    trained, factor = text.max_position_embeddings, rope.pop("factor")
    if model.original_max_model_len in (None, -1):
        model.max_model_len = min(model.max_model_len, trained)
    rope.update(dict.fromkeys({"type", "rope_type"} & rope.keys(), "default"))
    if model.max_model_len > trained:
        size = int(model.get_head_size() * rope.get("partial_rotary_factor", 1))
        stretch = factor * model.max_model_len / trained - (factor - 1)
        rope["rope_theta"] *= stretch ** (size / (size - 2))
        text.max_position_embeddings = model.max_model_len
        logger.warning(
            "Every request gets the dynamic RoPE base of %d tokens. For the trained base, set "
            "--max-model-len to at most %d.",
            model.max_model_len,
            trained,
        )


def _end_where_yarn_does(model: ModelConfig, rope: dict[str, Any]) -> None:
    """Keeps the context within the positions that YaRN covers, which is all that its table holds.

    vLLM takes the context from max_position_embeddings, and would read past the table's end.
    """
    original = rope.get("original_max_position_embeddings")
    if not (rope.get("rope_type", "").endswith("yarn") and original and rope.get("factor")):
        return
    if model.max_model_len <= (covered := math.ceil(original * rope["factor"])):
        return
    if model.original_max_model_len not in (None, -1):
        raise ValueError(
            f"This model's YaRN covers {covered:,} tokens, {rope['factor']:g} times its original "
            f"{original:,}. Lower --max-model-len to that, or raise the factor with --hf-overrides."
        )
    logger.info("The context is %d tokens, which is as far as this model's YaRN reaches.", covered)
    model.max_model_len = covered


def _keep_temperature_tuning(model: ModelConfig) -> None:
    """Makes Llama 4 scale its queries by position if its config says so, as Transformers does.

    vLLM reads that switch only from the generation config, and defaults it by --max-model-len.
    """
    name = "attn_temperature_tuning"
    if hasattr(model.hf_text_config, name) and name not in model.try_get_generation_config():
        default = {name: getattr(model.hf_text_config, name)}
        model.override_generation_config = default | model.override_generation_config


def _keep_coheres_window(model: ModelConfig) -> None:
    """Makes the sliding window of Cohere 2 as long as Transformers has it. vLLM adds a token."""
    text = model.hf_text_config
    adds_one = text.model_type in ("cohere2", "cohere2_moe")
    if adds_one and text.sliding_window and not model.using_transformers_backend():
        text.sliding_window -= 1


def apply(model: ModelConfig) -> None:
    """Completes and corrects the config of `model` in place."""
    implied_settings.fill_in(model.hf_text_config)
    _keep_temperature_tuning(model)
    _keep_coheres_window(model)
    for rope in _rope_parameters(model.hf_text_config):
        _scale_queries_by_position(model.hf_text_config, rope)
        _fix_dynamic_ntk(model, rope)
        _end_where_yarn_does(model, rope)
