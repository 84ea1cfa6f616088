"""Quantization configs, registered under vLLM's own names as well as ours.

vLLM's GPTQ, AWQ and FP8 configs choose among CUDA kernels before any hook is asked, so they are
replaced.
"""

from vllm.model_executor.layers.quantization import register_quantization_config

from vllm_arc.quantization.configs.base import (
    SERVED,
    WAY_OUT,
    ArcQuantizationConfig,
    Settings,
    fused_parts,
    lm_head_wanted,
    refuse,
    refuse_method,
    stores_small_head,
)
from vllm_arc.quantization.configs.compressed_tensors import CompressedTensorsConfig
from vllm_arc.quantization.configs.floats import Fp8Config, Mxfp4Config
from vllm_arc.quantization.configs.gguf import GgufConfig
from vllm_arc.quantization.configs.gptq_awq import AutoRoundConfig, AwqConfig, GptqConfig
from vllm_arc.quantization.configs.online import SymInt4Config, SymInt8Config
from vllm_arc.quantization.configs.vendors import ModelOptConfig, QuarkConfig

__all__ = [
    "SERVED",
    "WAY_OUT",
    "ArcQuantizationConfig",
    "AutoRoundConfig",
    "AwqConfig",
    "CompressedTensorsConfig",
    "Fp8Config",
    "GgufConfig",
    "GptqConfig",
    "ModelOptConfig",
    "Mxfp4Config",
    "QuarkConfig",
    "Settings",
    "SymInt4Config",
    "SymInt8Config",
    "fused_parts",
    "lm_head_wanted",
    "refuse",
    "refuse_method",
    "register",
    "stores_small_head",
]


def register() -> None:
    """Registers every config with vLLM, replacing vLLM's own of the same name."""
    for name, config in SERVED.items():
        register_quantization_config(name)(config)
