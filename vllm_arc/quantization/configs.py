"""Quantization configs, registered under vLLM's own names as well as ours. vLLM's GPTQ, AWQ and
FP8 configs choose among CUDA kernels before any hook is asked, so they are replaced."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_arc.config import additional_config
from vllm_arc.ops import quantize
from vllm_arc.quantization.linear_method import QuantizedLinearMethod
from vllm_arc.quantization.readers import ACT_ORDER, CheckpointLayout

Settings = dict[str, Any]
WAY_OUT = (
    "Use a GPTQ, AWQ, AutoRound, compressed-tensors or FP8 checkpoint, or the 16-bit one with "
    "--quantization sym_int4."
)
SERVED: dict[str, type["ArcQuantizationConfig"]] = {}
_LINEAR = torch.nn.Linear(1, 1, device="meta")


def refuse(what: str) -> ValueError:
    return ValueError(f"vllm-arc does not serve {what}. {WAY_OUT}")


def refuse_method(name: str) -> ValueError:
    if any(name in config.also_asked_as for config in SERVED.values()):
        return ValueError(
            f"--quantization {name} is for a checkpoint that its tool has quantized, and this one "
            "is not such. Leave it out, or quantize a 16-bit model with --quantization sym_int4."
        )
    return refuse(f"{name} quantization")


def fused_parts(prefix: str, packed_modules: Mapping[str, list[str]]) -> list[str]:
    """The names that a checkpoint gives the parts of a layer, such as those of `qkv_proj`."""
    parent, dot, leaf = prefix.rpartition(".")
    return [f"{parent}{dot}{part}" for part in packed_modules.get(leaf, [leaf])]


def lm_head_wanted() -> bool:
    return additional_config.quantize_lm_head(get_current_vllm_config())


class ArcQuantizationConfig(QuantizationConfig):
    names: ClassVar[tuple[str, ...]]  # vLLM reports the first
    stored_as: ClassVar[str | None] = None  # the checkpoint's quant_method, if it is another name
    # Other values of --quantization that such a checkpoint is started with. They choose among
    # kernels, or name the packing that its tool exported.
    also_asked_as: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        SERVED.update(dict.fromkeys(cls.__dict__.get("names", ()), cls))

    def __init__(
        self,
        layout: CheckpointLayout | None = None,
        lm_head: bool = False,
        scheme: str | None = None,
    ) -> None:
        """`lm_head` says that the checkpoint's is quantized; `scheme` quantizes while loading."""
        super().__init__()
        self._layout, self._lm_head, self._scheme = layout or CheckpointLayout(), lm_head, scheme

    @classmethod
    def get_name(cls) -> str:
        return cls.names[0]

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        # Read when config.json has no quantization_config.
        return ["quantize_config.json", "quant_config.json", "quantization_config.json"]

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Settings, user_quant: str | None, hf_config: object = None
    ) -> str | None:
        accepted = None, *cls.names, *cls.also_asked_as
        matches = str(hf_quant_cfg.get("quant_method")).lower() == cls.stored_as
        return cls.get_name() if matches and user_quant in accepted else None

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        """vLLM's drops g_idx, which shows whether a checkpoint uses act-order."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()

    def layout_of(self, layer: torch.nn.Module, prefix: str) -> CheckpointLayout | None:
        """None for an LM head that the checkpoint keeps in 16 bits."""
        return self._layout if isinstance(layer, LinearBase) or self._lm_head else None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if getattr(layer, "kv_cache_dtype", None) in ("fp8", "fp8_e4m3"):
            return BaseKVCacheMethod(self)  # it loads the cache's scales, if there are any
        if not isinstance(layer, LinearBase | ParallelLMHead):
            return None
        layout, scheme = self.layout_of(layer, prefix), self._scheme
        if isinstance(layer, ParallelLMHead) and layout is None:
            if not lm_head_wanted():
                return None
            # Four bits hurt the head most, so in a quantized checkpoint it gets eight.
            scheme = scheme or "sym_int8"
        # Routers and a delta rule's gates are tiny, and an error in them picks other experts or
        # builds up in the state. A vision tower only ever has large products, which would not gain.
        exact = isinstance(layer, GateLinear) or {"in_proj_ba", "visual"} & {*prefix.split(".")}
        quantizer = quantize.SCHEMES[scheme] if scheme and not exact else None
        method = QuantizedLinearMethod(prefix, layout or CheckpointLayout(), quantizer)
        # The Transformers backend adds to the mapping after it has made the layer.
        method.parts = lambda: [
            (name, self.layout_of(layer, name) or CheckpointLayout())
            for name in fused_parts(prefix, self.packed_modules_mapping)
        ]
        return method

    def for_experts(
        self, prefix: str
    ) -> tuple[CheckpointLayout, Callable[[torch.Tensor], Any] | None]:
        """`prefix` names one of the projections, each a plain linear layer to a checkpoint."""
        return self._layout, quantize.SCHEMES[self._scheme] if self._scheme else None


def stores_small_head(settings: Settings) -> bool:
    """Whether a checkpoint's quantization_config may have its LM head quantized."""
    if settings.get("quant_method") == "compressed-tensors":
        ignored = any("lm_head" in name for name in settings.get("ignore") or ())
        return not ignored
    layers = settings.get("extra_config") or {}
    return bool(settings.get("lm_head")) or any(
        "lm_head" in name and own.get("bits", 4) < 16 for name, own in layers.items()
    )


def _check_bits(settings: Settings, *keys: str) -> None:
    bits = next((settings[key] for key in keys if key in settings), None)
    if bits not in (4, 8):
        raise refuse(f"{bits}-bit weights" if bits else "a quantization_config without bits")


class _WhileLoading(ArcQuantizationConfig):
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


class SymInt4Config(_WhileLoading):
    names = ("sym_int4",)


class SymInt8Config(_WhileLoading):
    names = ("sym_int8",)


class Fp8Config(ArcQuantizationConfig):
    names = ("fp8",)

    @staticmethod
    def get_config_filenames() -> list[str]:
        # With no file at all, vLLM would use its own quantizer for a 16-bit checkpoint.
        return ["/config.json"]

    @classmethod
    def from_config(cls, config: Settings) -> ArcQuantizationConfig:
        return cls(scheme=None if "quant_method" in config else "fp8")


class Mxfp4Config(ArcQuantizationConfig):
    """gpt-oss's own packing, of its experts only."""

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


class GptqConfig(ArcQuantizationConfig):
    names = ("auto_gptq", "gptq", "gptq_marlin")
    stored_as = "gptq"
    also_asked_as = ("moe_wna16", "marlin", "ipex")

    @classmethod
    def from_config(cls, config: Settings) -> ArcQuantizationConfig:
        _check_bits(config, "bits")
        if (
            config.get("desc_act")
            and config.get("group_size") != -1
            and not config.get("static_groups")
        ):
            raise ValueError(f"vllm-arc cannot load this checkpoint: {ACT_ORDER}.")
        layout: Any = config.get("checkpoint_format") or config.get("format") or "gptq"
        if layout not in ("gptq", "gptq_v2"):
            raise refuse(f"GPTQ checkpoints in the {layout} format")
        return cls(CheckpointLayout(layout, config.get("sym", True)), bool(config.get("lm_head")))


class AwqConfig(ArcQuantizationConfig):
    names = ("auto_awq", "awq", "awq_marlin")
    stored_as = "awq"
    also_asked_as = ("moe_wna16", "marlin", "ipex")

    @classmethod
    def from_config(cls, config: Settings) -> ArcQuantizationConfig:
        _check_bits(config, "bits", "w_bit")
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
    _WORDS: ClassVar[dict[str, Any]] = {
        "auto_round:auto_gptq": "gptq",
        "auto_round:gptqmodel": "gptq_v2",
        "auto_round": "gptq_v2",
        "auto_round:auto_awq": "awq",
        "auto_round:fp8": None,
        "auto_round:llm_compressor": None,
    }

    @classmethod
    def from_config(cls, config: Settings) -> ArcQuantizationConfig:
        _check_bits(config, "bits")
        layout = config.get("packing_format") or "auto_round:auto_gptq"
        if layout not in cls._WORDS:
            raise refuse(f"AutoRound checkpoints packed as {layout}")
        if config.get("rotation_config") or config.get("hadamard_config"):
            raise refuse("AutoRound checkpoints with online rotations")
        return cls(
            CheckpointLayout(cls._WORDS[layout], config.get("sym", True)), stores_small_head(config)
        )


class CompressedTensorsConfig(ArcQuantizationConfig):
    """vLLM's parser finds a layer's scheme. It is asked about each part of a fused layer."""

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
            _check_bits(weights, "num_bits")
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
        """To the tool that wrote the checkpoint, a head or an expert was a plain linear layer."""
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

    def for_experts(self, prefix: str) -> tuple[CheckpointLayout, None]:
        # Matching tens of thousands of names takes seconds, and 16-bit experts fit any packing.
        if len(self._layouts) == 1:
            return replace(next(iter(self._layouts)), spare_scales=True), None
        return self._layout_by_name(prefix) or CheckpointLayout(), None


def register() -> None:
    for name, config in SERVED.items():
        register_quantization_config(name)(config)
