"""Our settings within vLLM's --additional-config."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Offload:
    layers: float = 0  # the first so many mixture layers
    resident: int | None = None  # experts of each that have room on the card

    def resident_in(self, layer: int, experts: int, top_k: int) -> int | None:
        """None for a layer that is not offloaded."""
        if layer >= self.layers:
            return None
        return min(self.resident or max(experts // 4, top_k), experts)


def _given(config: Any) -> dict[str, Any]:
    return config.additional_config if isinstance(config.additional_config, dict) else {}


def quantize_lm_head(config: Any) -> bool:
    wanted = _given(config).get("quantize_lm_head", False)
    if not isinstance(wanted, bool):
        raise ValueError(f"quantize_lm_head must be true or false, not {wanted!r}.")
    return wanted


def boundary_layers(config: Any) -> int | None:
    """How many layers at each end of a model TurboQuant leaves in 16 bits; None for vLLM's 2."""
    count = _given(config).get("turboquant_boundary_layers")
    if count is not None and not (type(count) is int and count >= 0):
        raise ValueError(f"turboquant_boundary_layers must be 0 or more layers, not {count!r}.")
    return count


def offload(config: Any) -> Offload:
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
