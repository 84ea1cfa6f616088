"""Reads and validates our settings within vLLM's --additional-config.

Each function takes anything with an `additional_config`: a `VllmConfig` or an `EngineArgs`.
"""

from dataclasses import dataclass
from typing import Any

# `vllm-arc quantize` notes its scheme under this key of config.json.
SAVED_SCHEME = "vllm_arc_quantize"
_LONGEST_IDLE_MINUTES = 10**7  # a timer takes no more than some centuries


@dataclass(frozen=True)
class Offload:
    """Says which MoE (mixture of experts) layers keep their experts in host memory."""

    layers: float = 0  # how many MoE layers are offloaded, from the first on; inf for all
    resident: int | None = None  # how many experts of each such layer stay on the card

    def resident_in(self, layer: int, experts: int, top_k: int) -> int | None:
        """Returns how many experts of MoE layer `layer` stay on the card.

        The default is a quarter of them, and at least `top_k`. Returns None for a layer that is
        not offloaded.
        """
        if layer >= self.layers:
            return None
        return min(self.resident or max(experts // 4, top_k), experts)


@dataclass(frozen=True)
class IdleSleep:
    """Says when a server falls asleep by itself, and at which of vLLM's levels."""

    minutes: float
    level: int


def _given(config: Any) -> dict[str, Any]:
    return config.additional_config if isinstance(config.additional_config, dict) else {}


def quantize_lm_head(config: Any) -> bool:
    """Returns whether the user asked for the LM head to be quantized like the linear layers."""
    wanted = _given(config).get("quantize_lm_head", False)
    if not isinstance(wanted, bool):
        raise ValueError(f"quantize_lm_head must be true or false, not {wanted!r}.")
    return wanted


def quantize_draft(config: Any) -> bool:
    """Returns whether a quantized model's drafter gets int4 weights, as it does by default."""
    wanted = _given(config).get("quantize_draft", True)
    if not isinstance(wanted, bool):
        raise ValueError(f"quantize_draft must be true or false, not {wanted!r}.")
    return wanted


def saved_scheme(config: Any) -> str | None:
    """Returns the scheme with which `vllm-arc quantize` saved this `VllmConfig`'s model, if it did.

    Such a checkpoint keeps its LM head in 16 bits, because some readers take one scheme for all
    layers. The head is then treated as that scheme treats it while loading.
    """
    if not (saved := getattr(config.model_config.hf_config, SAVED_SCHEME, None)):
        return None
    if saved.get("version") != 1:
        raise ValueError("A later vllm-arc has saved this checkpoint. Upgrade, or save it again.")
    return saved["scheme"]


def int8_head_by_default(config: Any) -> bool:
    """Returns whether a load-time scheme makes the LM head of this `VllmConfig` int8 unasked.

    A tied head is left alone, since its quantized copy would only add to the embedding. So is one
    that vLLM reads as a plain tensor: for pooling, or to compute logits in another dtype.
    """
    model = config.model_config
    is_tied = model.word_embeddings_untied_by_checkpoint or any(
        getattr(part, "tie_word_embeddings", False)
        for part in (model.hf_config, model.hf_text_config)
    )
    return (
        "quantize_lm_head" not in _given(config)
        and not is_tied
        and model.runner_type == "generate"
        and model.head_dtype == model.dtype
    )


def boundary_layers(config: Any) -> int | None:
    """Returns how many layers at each end TurboQuant leaves in 16 bits, or None for vLLM's 2."""
    count = _given(config).get("turboquant_boundary_layers")
    if count is not None and not (type(count) is int and count >= 0):
        raise ValueError(f"turboquant_boundary_layers must be 0 or more layers, not {count!r}.")
    return count


def offload(config: Any) -> Offload:
    """Returns the expert offload that `offload_expert_layers` and `resident_experts` ask for."""
    given = _given(config)
    layers, resident = given.get("offload_expert_layers", 0), given.get("resident_experts")
    if layers != "all" and not (type(layers) is int and layers >= 0):
        raise ValueError(
            f'offload_expert_layers must be a number of layers or "all", not {layers!r}.'
        )
    if resident is not None and not (type(resident) is int and resident > 0 and layers):
        raise ValueError(
            f"resident_experts must be a positive number, not {resident!r}, and needs "
            "offload_expert_layers."
        )
    return Offload(float("inf") if layers == "all" else layers, resident)


def idle_sleep(config: Any) -> IdleSleep | None:
    """Returns what `sleep_after_minutes` and `sleep_level` ask for, or None for never."""
    given = _given(config)
    minutes, level = given.get("sleep_after_minutes", 0), given.get("sleep_level", 1)
    if type(minutes) not in (int, float) or not 0 <= minutes <= _LONGEST_IDLE_MINUTES:
        raise ValueError(
            f"sleep_after_minutes must be a number of minutes, or 0 for never, not {minutes!r}."
        )
    if type(level) is not int or level not in (1, 2):
        raise ValueError(
            f"sleep_level must be 1, for weights in RAM, or 2, for weights on disk, not {level!r}."
        )
    if "sleep_level" in given and "sleep_after_minutes" not in given:
        raise ValueError("sleep_level needs sleep_after_minutes. Add that, or leave it out.")
    return IdleSleep(minutes, level) if minutes else None
