"""Linear layers and the LM head."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from vllm_arc import device
from vllm_arc.layers.report import Served
from vllm_arc.ops import linear
from vllm_arc.ops.tensors import suffix
from vllm_arc.quantization.method import QuantizedLinearMethod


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


_PLAIN_FORWARDS = {
    ReplicatedLinear.forward,
    ColumnParallelLinear.forward,
    RowParallelLinear.forward,
}


def _shorten(layer: Any) -> None:
    """On one card, vLLM's forward only reshapes around the product, which ours does not need and
    which costs as much host time as the launch."""
    if type(layer).forward not in _PLAIN_FORWARDS or layer.tp_size > 1:
        return
    apply, return_bias = layer.quant_method.apply, layer.return_bias
    added, returned = (None, layer.bias) if layer.skip_bias_add else (layer.bias, None)

    def forward(x: torch.Tensor) -> Any:
        out = apply(layer, x, added)
        return (out, returned) if return_bias else out

    layer.forward = forward


def bind(layer: Any, dtype: torch.dtype) -> Served | None:
    method, on = getattr(layer, "quant_method", None), device.current()
    if isinstance(method, QuantizedLinearMethod):
        _shorten(layer)
        labels = dict.fromkeys(weight.label for weight in method.weights)
        rows = on.dense_gemv_rows if list(labels) == ["16-bit"] else on.manifest.skinny_rows
        return Served(
            f"{' + '.join(labels)} linear",
            [name for weight in method.weights for name in weight.kernel_names],
            f"torch's matrix product above {rows} rows",
        )
    replacement = _METHODS.get(type(method))
    if not replacement or layer.weight.dtype != dtype or not linear.suits_gemv(layer.weight):
        return None
    layer.quant_method = replacement()
    _shorten(layer)
    if replacement is ArcEmbeddingMethod and type(layer).__name__ != "ParallelLMHead":
        return None  # the look-up itself is torch's
    return Served(
        "16-bit linear",
        on.row_variants(f"dense_gemv_{suffix(dtype)}"),
        f"torch's matrix product above {on.dense_gemv_rows} rows",
    )
