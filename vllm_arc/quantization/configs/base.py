"""The base class of the quantization configs, and their refusals."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_arc.config import additional_config
from vllm_arc.ops import quantize
from vllm_arc.quantization import draft_head
from vllm_arc.quantization.linear_method import QuantizedLinearMethod
from vllm_arc.quantization.readers import CheckpointLayout

Settings = dict[str, Any]
WAY_OUT = (
    "Use a GGUF, GPTQ, AWQ, AutoRound, compressed-tensors or FP8 checkpoint, or the 16-bit one "
    "with --quantization sym_int4."
)
# By each name that --quantization takes. A subclass adds itself when it is defined.
SERVED: dict[str, type["ArcQuantizationConfig"]] = {}


def refuse(what: str) -> ValueError:
    """Returns the error for an unsupported quantization, with advice on what to use instead."""
    return ValueError(f"vllm-arc does not serve {what}. {WAY_OUT}")


def refuse_method(name: str) -> ValueError:
    """Returns the error for a value of --quantization that no config accepted."""
    if name in SERVED or any(name in config.also_asked_as for config in SERVED.values()):
        return ValueError(
            f"--quantization {name} is for a checkpoint that its tool has quantized, and this one "
            "is not such. Leave it out, or quantize a 16-bit model with --quantization sym_int4."
        )
    return refuse(f"{name} quantization")


def fused_parts(prefix: str, packed_modules: Mapping[str, list[str]]) -> list[str]:
    """Returns the names that a checkpoint gives the parts of a layer such as `qkv_proj`."""
    parent, dot, leaf = prefix.rpartition(".")
    return [f"{parent}{dot}{part}" for part in packed_modules.get(leaf, [leaf])]


def lm_head_wanted() -> bool:
    """Returns whether the user asked for a 16-bit LM head to be quantized while loading."""
    return additional_config.quantize_lm_head(get_current_vllm_config())


def _head_scheme(scheme: str | None) -> str | None:
    """Returns the scheme for an LM head that is stored in 16 bits, or None to leave it so.

    `scheme` is that of the other layers, and None in another tool's quantized checkpoint.
    """
    from vllm.compilation import backends

    if draft_head.is_making_a_sharing_draft():
        return None
    # Four bits hurt the head most, so it gets them only when the user asks for both.
    if lm_head_wanted():
        return scheme or "sym_int8"
    # An MTP draft takes the target's head once it is loaded, and may have no weights for its own.
    is_target = backends.model_tag == "backbone"
    if scheme and is_target and additional_config.int8_head_by_default(get_current_vllm_config()):
        return "sym_int8"
    return None


class ArcQuantizationConfig(QuantizationConfig):
    """Gives every linear layer a QuantizedLinearMethod. A subclass parses one kind of
    quantization_config into a CheckpointLayout."""

    names: ClassVar[tuple[str, ...]]  # vLLM reports the first
    stored_as: ClassVar[str | None] = None  # the checkpoint's quant_method, if it is another name
    # Other values of --quantization that such a checkpoint is started with. They choose among
    # kernels, or name the layout that its tool exported.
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
        """Keeps g_idx, which vLLM's mapper drops and which shows whether act-order is used."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()

    def layout_of(self, layer: torch.nn.Module, prefix: str) -> CheckpointLayout | None:
        """Returns the layer's layout, or None for an LM head that is stored in 16 bits."""
        return self._layout if isinstance(layer, LinearBase) or self._lm_head else None

    def _layers_scheme(self) -> str | None:
        """Returns the scheme for the layers being made, where they are stored in 16 bits.

        A drafter that is built with the model's own config, as an MTP head is, gets four bits.
        """
        from vllm.compilation import backends

        if backends.model_tag != "eagle_head":
            return self._scheme
        config = get_current_vllm_config()
        is_int4 = self is config.quant_config and additional_config.quantize_draft(config)
        return "sym_int4" if is_int4 else self._scheme

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if getattr(layer, "kv_cache_dtype", None) in ("fp8", "fp8_e4m3"):
            return BaseKVCacheMethod(self)  # it loads the cache's scales, if there are any
        if not isinstance(layer, LinearBase | ParallelLMHead):
            return None
        layout, scheme = self.layout_of(layer, prefix), self._layers_scheme()
        if prefix.rpartition(".")[2] in ("score", "classifier"):
            scheme = None  # it has a row for each label, and its error would be the result's
        saved = additional_config.saved_scheme(get_current_vllm_config())
        if isinstance(layer, ParallelLMHead) and (layout is None or saved):
            layout, scheme = None, _head_scheme(self._scheme or saved)
            if scheme is None:
                return None
        # Routers and a gated delta net's gates are tiny, and an error in them picks other experts
        # or builds up in the state.
        keep_16_bit = isinstance(layer, GateLinear) or "in_proj_ba" in prefix.split(".")
        quantizer = quantize.SCHEMES[scheme] if scheme and not keep_16_bit else None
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
        """Returns the layout of the expert's projection named `prefix`, and the quantizer for it if
        it is to be quantized while loading."""
        scheme = self._layers_scheme()
        return self._layout, quantize.SCHEMES[scheme] if scheme else None


def stores_small_head(settings: Settings) -> bool:
    """Returns whether a checkpoint with this quantization_config may have a quantized LM head."""
    if settings.get("quant_method") == "compressed-tensors":
        ignored = any("lm_head" in name for name in settings.get("ignore") or ())
        return not ignored
    if str(settings.get("quant_method")).startswith(("modelopt", "quark")):
        own = settings.get("quantization", settings)
        if layers := own.get("quantized_layers"):
            return any("lm_head" in name for name in layers)
        kept = own.get("ignore") or own.get("exclude_modules") or own.get("exclude") or ()
        return not any("lm_head" in name for name in kept)
    layers = settings.get("extra_config") or {}
    return bool(settings.get("lm_head")) or any(
        "lm_head" in name and own.get("bits", 4) < 16 for name, own in layers.items()
    )


def check_bits(settings: Settings, *keys: str) -> None:
    """Refuses a config unless the first of `keys` that it has says 4 or 8 bits."""
    bits = next((settings[key] for key in keys if key in settings), None)
    if bits not in (4, 8):
        raise refuse(f"{bits}-bit weights" if bits else "a quantization_config without bits")
