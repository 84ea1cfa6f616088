"""Linear layers and the LM head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from vllm_arc.device import current_device
from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.ops import linear
from vllm_arc.quantization.linear_method import QuantizedLinearMethod
from vllm_arc.quantization.weights import Weight, dense_weight, multiply


@dataclass(eq=False)
class LinearOp(LayerOp):
    weights: Sequence[Weight]  # their outputs lie side by side
    bias: torch.Tensor | None
    activation: str | None = None  # of a gate and up projection in one weight

    def run(self, *inputs: torch.Tensor) -> torch.Tensor:
        if self.activation is None:
            return multiply(inputs[0], self.weights, self.bias)
        (weight,) = self.weights
        return weight.multiply(inputs[0], weight.stored, self.bias, self.activation)

    def empty_outputs(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        width = linear.output_width(sum(weight.n for weight in self.weights), self.activation)
        return [inputs[0].new_empty((*inputs[0].shape[:-1], width))]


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
    GateLinear.forward,  # may widen its result, which our router does by itself
}


def _shorten(layer: Any, weights: Sequence[Weight]) -> LinearOp | None:
    """On one card, vLLM's forward only reshapes around the product, which ours does not need and
    which costs as much host time as the launch."""
    if not isinstance(layer, LinearBase):
        return None
    if type(layer).forward not in _PLAIN_FORWARDS or layer.tp_size > 1:
        # It keeps its own forward, and the product inside is still one node of a trace.
        product = LinearOp(weights, None)
        layer.quant_method.apply = lambda layer, x, bias=None: (
            product(x) if bias is None else product(x) + bias
        )
        return product
    return_bias = layer.return_bias
    added, returned = (None, layer.bias) if layer.skip_bias_add else (layer.bias, None)
    op = LinearOp(weights, None if added is None else added.data)

    def forward(x: torch.Tensor) -> Any:
        return (op(x), returned) if return_bias else op(x)

    layer.forward = forward
    return op


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    method, device = getattr(layer, "quant_method", None), current_device()
    if isinstance(method, QuantizedLinearMethod):
        weights = method.weights
    else:
        replacement = _METHODS.get(type(method))
        if not replacement or layer.weight.dtype != dtype or not linear.suits_gemv(layer.weight):
            return None
        layer.quant_method = replacement()
        if replacement is ArcEmbeddingMethod and type(layer).__name__ != "ParallelLMHead":
            return None  # the look-up itself is not a product
        weights = [dense_weight(layer.weight.data)]
    labels = dict.fromkeys(weight.label for weight in weights)
    rows = device.dense_gemv_rows if list(labels) == ["16-bit"] else device.manifest.skinny_rows
    note = f"torch's matrix product above {rows} rows"
    if not all(weight.kernel_names for weight in weights):
        note = "torch's matrix product, since the width is not a multiple of 8"
    return LayerBinding(
        f"{' + '.join(labels)} linear",
        [name for weight in weights for name in weight.kernel_names],
        note,
        _shorten(layer, weights),
        sum(weight.nbytes for weight in weights),
        repacked=isinstance(method, QuantizedLinearMethod),
    )
