"""Configs for the checkpoints of NVIDIA's ModelOpt and AMD's Quark.

Their tensors show each layer's format, so a config only refuses what the readers do not serve.
"""

import re
from collections.abc import Iterator
from typing import Any

from vllm_arc.quantization.configs.base import (
    ArcQuantizationConfig,
    Settings,
    refuse,
    stores_small_head,
)

_MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"),
    *("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "W4A8_MXFP4_FP8"),
)


class ModelOptConfig(ArcQuantizationConfig):
    # vLLM turns on passes for NVIDIA's FP4 units under the other names, so they all give the first.
    names = ("modelopt", "modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8", "modelopt_int8")

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Settings, user_quant: str | None, hf_config: object = None
    ) -> str | None:
        stored = str(hf_quant_cfg.get("quant_method")).lower() in cls.names
        return cls.get_name() if stored and user_quant in (None, *cls.names) else None

    @classmethod
    def from_config(cls, config: Settings) -> ArcQuantizationConfig:
        # hf_quant_config.json nests the settings, and config.json does not.
        settings = config.get("quantization", config)
        layers = settings.get("quantized_layers") or {}
        for one in (settings, *layers.values()):
            algorithm = str(one.get("quant_algo")).upper()
            if algorithm not in (*_MODELOPT_ALGORITHMS, "MIXED_PRECISION"):
                raise refuse(f"ModelOpt's {algorithm}")
        return cls(lm_head=stores_small_head(config))


def _quark_weights(config: Settings) -> Iterator[Any]:
    layers = config.get("layer_quant_config") or {}
    types = config.get("layer_type_quant_config") or {}
    for one in (config.get("global_quant_config") or {}, *layers.values(), *types.values()):
        if one.get("weight"):
            yield one["weight"]


class QuarkConfig(ArcQuantizationConfig):
    names = ("quark",)

    @classmethod
    def from_config(cls, config: Settings) -> ArcQuantizationConfig:
        for weight in _quark_weights(config):
            if isinstance(weight, list):
                raise refuse("Quark checkpoints that are quantized in two stages")
            dtype = weight.get("dtype")
            is_mxfp4 = (dtype, weight.get("group_size"), weight.get("scale_format")) == (
                "fp4",
                32,
                "e8m0",
            )
            if not (is_mxfp4 or (dtype == "fp8_e4m3" and weight.get("scale_format") != "e8m0")):
                raise refuse(f"Quark's {dtype} weights, other than FP8 and MXFP4")
        algorithms = config.get("algo_config") or ()
        for one in [algorithms] if isinstance(algorithms, dict) else algorithms:
            if any(one.get(key) for key in ("online_r1_rotation", "r3", "r4")):
                raise refuse("Quark checkpoints with online rotations")
        return cls(lm_head=stores_small_head(config))

    @staticmethod
    def get_cache_scale_mapper() -> Any:
        """Quark stores the KV cache's scales as those of the projections' outputs."""
        from vllm.model_executor.models.utils import WeightsMapper

        renamed: dict[re.Pattern[str], str | None] = {
            re.compile(r"\.([qkv])_proj\.output_scale$"): r".attn.\1_scale",
            re.compile(r"\.prob_output_scale$"): ".attn.prob_scale",
        }
        ours = WeightsMapper(orig_to_new_regex=renamed)
        return ours | ArcQuantizationConfig.get_cache_scale_mapper()
