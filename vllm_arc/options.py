"""Expert offload, as vLLM's --additional-config sets it."""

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


def offload(config: Any) -> Offload:
    given = config.additional_config if isinstance(config.additional_config, dict) else {}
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
