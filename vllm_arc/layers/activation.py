"""Gated activations."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul

from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.ops.activation import gated_activation
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.patches import on_demand


@dataclass(eq=False)
class GatedActivationOp(LayerOp):
    activation: str

    def run(self, *inputs: torch.Tensor) -> torch.Tensor:
        return gated_activation(inputs[0], self.activation)

    def empty_outputs(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        (x,) = inputs
        return [x.new_empty((*x.shape[:-1], x.shape[-1] // 2))]


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    if type(layer) is SiluAndMul:
        activation = "silu"
    elif type(layer) is GeluAndMul:
        activation = "gelu_tanh" if layer.approximate == "tanh" else "gelu"
    else:
        return None
    op = GatedActivationOp(activation)
    on_demand.set_forward(layer, op)
    return LayerBinding(
        f"{activation}-and-mul", [instance_name("gated_activation", dtype, run=8)], op=op
    )
