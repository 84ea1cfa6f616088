"""Configs that quantize a 16-bit checkpoint to integers while it loads."""

from vllm_arc.quantization.configs.base import ArcQuantizationConfig, Settings


class _OnlineConfig(ArcQuantizationConfig):
    def __init__(self) -> None:
        super().__init__(scheme=self.get_name())

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: Settings) -> ArcQuantizationConfig:
        raise ValueError(
            f"{cls.get_name()} quantizes a 16-bit checkpoint while loading, but this one has a "
            "quantization_config. Leave out --quantization, or use the 16-bit model."
        )


class SymInt4Config(_OnlineConfig):
    names = ("sym_int4",)


class SymInt8Config(_OnlineConfig):
    names = ("sym_int8",)
