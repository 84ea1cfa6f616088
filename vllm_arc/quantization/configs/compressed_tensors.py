"""The config for compressed-tensors checkpoints."""

import copy
from dataclasses import replace
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase

from vllm_arc.quantization.configs.base import ArcQuantizationConfig, Settings, check_bits, refuse
from vllm_arc.quantization.readers import CheckpointLayout

_LINEAR = torch.nn.Linear(1, 1, device="meta")


class CompressedTensorsConfig(ArcQuantizationConfig):
    """Asks vLLM's parser for the scheme of each layer, and of each part of a fused layer."""

    names = ("compressed-tensors",)

    def __init__(self, parsed: Any) -> None:
        super().__init__()
        self._parsed = parsed
        # As in compressed-tensors itself, a layer's name outranks a pattern that matches it.
        schemes = sorted(parsed.target_scheme_map.items(), key=lambda s: ("re:" in s[0], s[0]))
        parsed.target_scheme_map = dict(schemes)
        self._layouts = {self._layout_from(scheme) for _, scheme in schemes}

    @classmethod
    def from_config(cls, config: Settings) -> ArcQuantizationConfig:
        from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors

        if config.get("transform_config"):
            raise refuse("compressed-tensors checkpoints with transforms")
        config, reordered = copy.deepcopy(config), []
        for group in config.get("config_groups", {}).values():
            weights = group.get("weights") or {"num_bits": 8}
            check_bits(weights, "num_bits")
            # The parser refuses this setting, which compressed-tensors no longer writes.
            if weights.get("actorder") in ("group", "dynamic", True):
                weights["actorder"] = None
                reordered += group["targets"]
        parsed = compressed_tensors.CompressedTensorsConfig.from_config(config)
        for target in reordered:
            parsed.target_scheme_map[target]["act_order"] = True
        return cls(parsed)

    @staticmethod
    def _layout_from(scheme: Settings) -> CheckpointLayout:
        weights, inputs = scheme["weights"], scheme.get("input_activations")
        if weights is None:
            return CheckpointLayout()
        # Only W8A8 has a kernel that quantizes its activations. All others keep them in 16 bits.
        if inputs is None or (inputs.type, inputs.num_bits, weights.num_bits) != ("int", 8, 8):
            return CheckpointLayout(
                symmetric=weights.symmetric,
                act_order=scheme.get("act_order", False),
                int8_holds_int4=weights.num_bits == 4,
            )
        if not (weights.symmetric and inputs.symmetric) or weights.strategy == "group":
            raise refuse("W8A8 with zero points or grouped scales")
        return CheckpointLayout(int8_inputs="dynamic" if inputs.dynamic else "static")

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._parsed.apply_vllm_mapper(hf_to_vllm_mapper)

    def _layout_by_name(self, prefix: str) -> CheckpointLayout | None:
        """Matches by name, as the tool did: it saw an LM head or an expert as a plain Linear."""
        scheme = self._parsed.get_scheme_dict(_LINEAR, prefix)
        return scheme and replace(self._layout_from(scheme), spare_scales=True)

    def layout_of(self, layer: torch.nn.Module, prefix: str) -> CheckpointLayout | None:
        if isinstance(layer, LinearBase):
            return self._layout_by_name(prefix) or CheckpointLayout()
        model = get_current_vllm_config().model_config
        tied = getattr(model.hf_text_config, "tie_word_embeddings", False)
        if tied and self._parsed.get_scheme_dict(layer, prefix) is None:
            return None
        return self._layout_by_name(prefix)

    def for_experts(self, prefix: str) -> tuple[CheckpointLayout, Any]:
        _, quantizer = super().for_experts(prefix)
        # Matching tens of thousands of names takes seconds, and 16-bit experts fit any layout.
        if len(self._layouts) == 1:
            return replace(next(iter(self._layouts)), spare_scales=True), quantizer
        return self._layout_by_name(prefix) or CheckpointLayout(), quantizer
