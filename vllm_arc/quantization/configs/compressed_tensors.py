"""The config for compressed-tensors checkpoints."""

from dataclasses import replace
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase

from vllm_arc.quantization.configs.base import ArcQuantizationConfig, Settings, check_bits, refuse
from vllm_arc.quantization.readers import ACT_ORDER, CheckpointLayout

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
        for group in config.get("config_groups", {}).values():
            weights = group.get("weights") or {"num_bits": 8}
            check_bits(weights, "num_bits")
            if weights.get("actorder") in ("group", "dynamic", True):
                raise ValueError(f"vllm-arc cannot load this checkpoint: {ACT_ORDER}.")
            if weights.get("strategy") == "tensor_group":
                raise refuse("NVFP4")
        return cls(compressed_tensors.CompressedTensorsConfig.from_config(config))

    @staticmethod
    def _layout_from(scheme: Settings) -> CheckpointLayout:
        weights, inputs = scheme["weights"], scheme.get("input_activations")
        # Arc has no FP8 or FP4 matrix unit, so those activations stay in 16 bits.
        if weights is None or inputs is None or inputs.type != "int":
            return CheckpointLayout(symmetric=weights is None or weights.symmetric)
        if (weights.num_bits, inputs.num_bits) != (8, 8):
            raise refuse(f"W{weights.num_bits}A{inputs.num_bits}")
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
