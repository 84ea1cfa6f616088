"""Gated activations."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul

from vllm_arc import compat
from vllm_arc.layers.op import LayerOp
from vllm_arc.layers.report import Served
from vllm_arc.ops.activation import gated_activation
from vllm_arc.ops.tensors import suffix


@dataclass(eq=False)
class Gated(LayerOp):
    activation: str

    def run(self, *inputs: torch.Tensor) -> torch.Tensor:
        return gated_activation(inputs[0], self.activation)

    def empty_outputs(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        (x,) = inputs
        return [x.new_empty((*x.shape[:-1], x.shape[-1] // 2))]


def bind(layer: Any, dtype: torch.dtype) -> Served | None:
    if type(layer) is SiluAndMul:
        activation = "silu"
    elif type(layer) is GeluAndMul:
        activation = "gelu_tanh" if layer.approximate == "tanh" else "gelu"
    else:
        return None
    op = Gated(activation)
    compat.set_forward(layer, op)
    return Served(f"{activation}-and-mul", [f"gated_activation_{suffix(dtype)}_8"], op=op)
