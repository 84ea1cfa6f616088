"""Linear layers and the LM head."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from vllm_arc import device
from vllm_arc.layers.report import Served
from vllm_arc.ops import linear, quantized_linear
from vllm_arc.ops.tensors import suffix
from vllm_arc.quantization.sym_int4 import SymInt4LinearMethod


class _OnGemv:
    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        # vLLM's parameter class would intercept every query of the tensor.
        return linear.linear(x, layer.weight.data, bias)


class ArcLinearMethod(_OnGemv, UnquantizedLinearMethod):
    pass


class ArcEmbeddingMethod(_OnGemv, UnquantizedEmbeddingMethod):
    """An embedding may double as the LM head."""


_METHODS = {
    UnquantizedLinearMethod: ArcLinearMethod,
    UnquantizedEmbeddingMethod: ArcEmbeddingMethod,
}


def bind(layer: Any, dtype: torch.dtype) -> Served | None:
    method, on = getattr(layer, "quant_method", None), device.current()
    if isinstance(method, SymInt4LinearMethod):
        gemv = on.row_variants(quantized_linear.gemv_family(dtype, method.packed.group_size))
        return Served(
            "int4 linear",
            [*gemv, f"dequantize_int4_{suffix(dtype)}"],
            f"torch's matrix product above {on.quantized_gemv_rows} rows",
        )
    replacement = _METHODS.get(type(method))
    if not replacement or layer.weight.dtype != dtype or not linear.suits_gemv(layer.weight):
        return None
    layer.quant_method = replacement()
    if replacement is ArcEmbeddingMethod and type(layer).__name__ != "ParallelLMHead":
        return None  # the look-up itself is torch's
    return Served(
        "16-bit linear",
        on.row_variants(f"dense_gemv_{suffix(dtype)}"),
        f"torch's matrix product above {on.dense_gemv_rows} rows",
    )
