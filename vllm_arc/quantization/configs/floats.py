"""Configs for FP8 and MXFP4 weights."""

from vllm_arc.quantization.configs.base import ArcQuantizationConfig, Settings


class Fp8Config(ArcQuantizationConfig):
    """Loads an FP8 checkpoint, or quantizes a 16-bit one to FP8 while loading."""

    names = ("fp8",)

    @staticmethod
    def get_config_filenames() -> list[str]:
        # With no file at all, vLLM would use its own quantizer for a 16-bit checkpoint.
        return ["/config.json"]

    @classmethod
    def from_config(cls, config: Settings) -> ArcQuantizationConfig:
        return cls(scheme=None if "quant_method" in config else "fp8")


class Mxfp4Config(ArcQuantizationConfig):
    """Loads gpt-oss's own MXFP4 layout, in which only the experts are quantized."""

    names = ("gpt_oss_mxfp4",)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Settings, user_quant: str | None, hf_config: object = None
    ) -> str | None:
        stored = hf_quant_cfg.get("quant_method") in ("mxfp4", *cls.names)
        return (
            cls.get_name() if stored and getattr(hf_config, "model_type", "") == "gpt_oss" else None
        )

    @classmethod
    def from_config(cls, config: Settings) -> ArcQuantizationConfig:
        return cls()
