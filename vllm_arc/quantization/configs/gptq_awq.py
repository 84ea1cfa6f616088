"""Configs for GPTQ and AWQ checkpoints, and for AutoRound, which exports in their layouts."""

from typing import Any, ClassVar

from vllm_arc.quantization.configs.base import (
    ArcQuantizationConfig,
    Settings,
    check_bits,
    refuse,
    stores_small_head,
)
from vllm_arc.quantization.readers import CheckpointLayout


class GptqConfig(ArcQuantizationConfig):
    names = ("auto_gptq", "gptq", "gptq_marlin")
    stored_as = "gptq"
    also_asked_as = ("moe_wna16", "marlin", "ipex")

    @classmethod
    def from_config(cls, config: Settings) -> ArcQuantizationConfig:
        check_bits(config, "bits")
        grouped = config.get("group_size") != -1 and not config.get("static_groups")
        layout: Any = config.get("checkpoint_format") or config.get("format") or "gptq"
        if layout not in ("gptq", "gptq_v2"):
            raise refuse(f"GPTQ checkpoints in the {layout} format")
        act_order = bool(config.get("desc_act")) and grouped
        return cls(
            CheckpointLayout(layout, config.get("sym", True), act_order=act_order),
            bool(config.get("lm_head")),
        )


class AwqConfig(ArcQuantizationConfig):
    names = ("auto_awq", "awq", "awq_marlin")
    stored_as = "awq"
    also_asked_as = ("moe_wna16", "marlin", "ipex")

    @classmethod
    def from_config(cls, config: Settings) -> ArcQuantizationConfig:
        check_bits(config, "bits", "w_bit")
        if (
            layout := str(config.get("version") or config.get("format") or "gemm").lower()
        ) != "gemm":
            raise refuse(f"AWQ checkpoints in the {layout} format")
        return cls(CheckpointLayout("awq"), bool(config.get("lm_head")))


class AutoRoundConfig(ArcQuantizationConfig):
    names = ("inc",)
    stored_as = "auto-round"
    also_asked_as = (
        *("auto-round", "auto_round", "autoround"),
        *(*GptqConfig.names, *AwqConfig.names, *GptqConfig.also_asked_as),
    )
    _QWEIGHT_LAYOUTS: ClassVar[dict[str, Any]] = {
        "auto_round:auto_gptq": "gptq",
        "auto_round:gptqmodel": "gptq_v2",
        "auto_round": "gptq_v2",
        "auto_round:auto_awq": "awq",
        "auto_round:fp8": None,
        "auto_round:llm_compressor": None,
    }

    @classmethod
    def from_config(cls, config: Settings) -> ArcQuantizationConfig:
        check_bits(config, "bits")
        layout = config.get("packing_format") or "auto_round:auto_gptq"
        if layout not in cls._QWEIGHT_LAYOUTS:
            raise refuse(f"AutoRound checkpoints packed as {layout}")
        if config.get("rotation_config") or config.get("hadamard_config"):
            raise refuse("AutoRound checkpoints with online rotations")
        return cls(
            CheckpointLayout(cls._QWEIGHT_LAYOUTS[layout], config.get("sym", True)),
            stores_small_head(config),
        )
