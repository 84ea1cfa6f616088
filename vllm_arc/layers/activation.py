"""The activations of MLPs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.activation import GeluAndMul, ReLUSquaredActivation, SiluAndMul

from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.rebinding import Rebinding
from vllm_arc.ops.activation import gated_activation, relu_squared
from vllm_arc.ops.kernel_lookup import instance_name


@dataclass(eq=False)
class GatedActivationOp(LayerOp):
    """Computes activation(gate) * up."""

    activation: str

    def run(self, x: Tensor) -> Tensor:
        """Maps x [..., 2 * width], which holds the gate and then up, to [..., width]."""
        return gated_activation(x, self.activation)

    def empty_outputs(self, x: Tensor) -> list[Tensor]:
        return [x.new_empty((*x.shape[:-1], x.shape[-1] // 2))]


class ReluSquaredOp(LayerOp):
    def run(self, x: Tensor) -> Tensor:
        return relu_squared(x)


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    if type(layer) is ReLUSquaredActivation:
        Rebinding.RELU_SQUARED.install(layer, squared := ReluSquaredOp())
        return LayerBinding("squared ReLU", [instance_name("relu_squared", dtype)], op=squared)
    if type(layer) is SiluAndMul:
        activation = "silu"
    elif type(layer) is GeluAndMul:
        activation = "gelu_tanh" if layer.approximate == "tanh" else "gelu"
    else:
        return None
    op = GatedActivationOp(activation)
    Rebinding.GATED_ACTIVATION.install(layer, op)
    return LayerBinding(
        f"{activation}-and-mul", [instance_name("gated_activation", dtype, run=8)], op=op
    )
