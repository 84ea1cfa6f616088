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
from vllm_arc.layers.rebinding import Rebinding
from vllm_arc.ops import fused_gemv, linear
from vllm_arc.ops.deferred_norm import DeferredNorm, values_of
from vllm_arc.ops.quantized_linear import quantized_linear
from vllm_arc.quantization.linear_method import QuantizedLinearMethod
from vllm_arc.quantization.weights import Weight, dense_weight, multiply, side_by_side


@dataclass(eq=False)
class LinearOp(LayerOp):
    """Computes x @ weight.T + bias, and optionally the gated activation of that."""

    weights: Sequence[Weight]  # their outputs are concatenated
    bias: torch.Tensor | None
    activation: str | None = None  # only for a single weight that holds the gate and then up

    @property
    def gemv_weight(self) -> Any:
        """The layer's one weight, if a plain GEMV of x with it is all that it takes; else None."""
        first, *others = self.weights
        plain = first.multiply in (linear.linear, quantized_linear)
        return first.stored if plain and not others else None

    @property
    def max_fused_rows(self) -> int:
        """The most rows at which the layer can take run_fused()."""
        if len(self.weights) > 1 and all(w.multiply is quantized_linear for w in self.weights):
            return min(fused_gemv.max_rows(weight.stored) for weight in self.weights)
        return fused_gemv.max_rows(self.gemv_weight, self.activation)

    def run_fused(
        self, x: torch.Tensor | DeferredNorm, side_weight: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the layer's result and the side projection's, with a launch for each weight."""
        if len(self.weights) == 1:
            weight = self.weights[0].stored
            return fused_gemv.fused_gemv(x, weight, self.bias, self.activation, side_weight)[:2]
        out, parts = side_by_side(values_of(x), self.weights, self.bias)
        sides = [
            fused_gemv.fused_gemv(x, weight, bias, None, None if i else side_weight, out=own).side
            for i, (weight, bias, own) in enumerate(parts)
        ]
        return out, sides[0]

    def run(self, x: torch.Tensor | DeferredNorm) -> torch.Tensor:
        """Maps x [..., k] to [..., n], or to [..., n / 2] with an activation."""
        if isinstance(x, DeferredNorm):
            return self.run_fused(x)[0]
        if self.activation is None:
            return multiply(x, self.weights, self.bias)
        (weight,) = self.weights
        return weight.multiply(x, weight.stored, self.bias, self.activation)

    def empty_outputs(self, x: torch.Tensor) -> list[torch.Tensor]:
        width = linear.output_width(sum(weight.n for weight in self.weights), self.activation)
        return [x.new_empty((*x.shape[:-1], width))]


class _OnGemv:
    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        # vLLM's parameter class would intercept every query of the tensor.
        return linear.linear(x, layer.weight.data, bias)


class ArcLinearMethod(_OnGemv, UnquantizedLinearMethod):
    """Runs an unquantized linear layer on our GEMV."""


class ArcEmbeddingMethod(_OnGemv, UnquantizedEmbeddingMethod):
    """Runs the LM head on our GEMV. With tied weights, that may be the embedding layer."""


_METHODS = {
    UnquantizedLinearMethod: ArcLinearMethod,
    UnquantizedEmbeddingMethod: ArcEmbeddingMethod,
}


_PLAIN_FORWARDS = {
    ReplicatedLinear.forward,
    ColumnParallelLinear.forward,
    RowParallelLinear.forward,
    GateLinear.forward,  # it may widen its result to float32, as our router does anyway
}


def _rebind_forward(layer: Any, weights: Sequence[Weight]) -> LinearOp | None:
    """Skips vLLM's forward where it can.

    Without tensor parallelism that only reshapes around the GEMM. Our kernels do not need the
    reshapes, which cost as much host time as the launch.
    """
    if not isinstance(layer, LinearBase):
        return None
    if type(layer).forward not in _PLAIN_FORWARDS or layer.tp_size > 1:
        # The layer keeps its forward, and the GEMM inside it is still one node of a trace.
        gemm = LinearOp(weights, None)
        Rebinding.LINEAR_APPLY.install(
            layer.quant_method,
            lambda layer, x, bias=None: gemm(x) if bias is None else gemm(x) + bias,
        )
        return gemm
    return_bias = layer.return_bias
    added, returned = (None, layer.bias) if layer.skip_bias_add else (layer.bias, None)
    op = LinearOp(weights, None if added is None else added.data)

    def forward(x: torch.Tensor) -> Any:
        return (op(x), returned) if return_bias else op(x)

    Rebinding.LINEAR.install(layer, forward)
    return op


def _torch_note(weights: Sequence[Weight]) -> str:
    """Says when torch's GEMM serves the layer, which may differ among the parts of a fused one."""
    if not all(weight.kernel_names for weight in weights):
        return "torch's matrix product, since the width is not a multiple of 8"
    device = current_device()
    dense, quantized = device.dense_gemv_rows, device.manifest.skinny_rows
    labels = {weight.label for weight in weights}
    if "W8A8" not in labels:
        quantized = device.manifest.dequantized_rows - 1
    note = f"torch's matrix product above {dense if labels == {'16-bit'} else quantized} rows"
    is_mixed = "16-bit" in labels and len(labels) > 1
    return f"{note}, and above {dense} for the 16-bit part" if is_mixed else note


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    method = getattr(layer, "quant_method", None)
    if isinstance(method, QuantizedLinearMethod):
        weights = method.weights
    else:
        replacement = _METHODS.get(type(method))
        if replacement and isinstance(layer, GateLinear):
            # vLLM widens some routers' weights to float32 on devices that lack its router GEMM.
            layer.to(dtype)
        if not replacement or layer.weight.dtype != dtype or not linear.suits_gemv(layer.weight):
            return None
        Rebinding.LINEAR_METHOD.install(layer, replacement())
        if replacement is ArcEmbeddingMethod and type(layer).__name__ != "ParallelLMHead":
            return None  # embedding.bind serves the look-up
        weights = [dense_weight(layer.weight.data)]
    labels = dict.fromkeys(weight.label for weight in weights)
    return LayerBinding(
        f"{' + '.join(labels)} linear",
        [name for weight in weights for name in weight.kernel_names],
        _torch_note(weights),
        _rebind_forward(layer, weights),
        sum(weight.nbytes for weight in weights),
        repacked=isinstance(method, QuantizedLinearMethod),
    )
