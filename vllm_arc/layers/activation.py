"""The activations of MLPs."""

from dataclasses import dataclass
from types import SimpleNamespace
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


def _binding(op: GatedActivationOp, dtype: torch.dtype) -> LayerBinding:
    kernel = instance_name("gated_activation", dtype, run=8)
    return LayerBinding(f"{op.activation}-and-mul", [kernel], op=op)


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
    return _binding(op, dtype)


def _is_swiglu(mlp: Any) -> bool:
    """Tries the MLP's own code on a small input, with its projections left out."""
    x = torch.linspace(-3, 3, 16, dtype=torch.float32, device="cpu").view(1, 2, 8)
    bare = SimpleNamespace(
        gate_up_proj=torch.clone, activation_fn=mlp.activation_fn, down_proj=torch.clone
    )
    expected = torch.nn.functional.silu(x[..., :4]) * x[..., 4:]
    try:
        torch.testing.assert_close(type(mlp).forward(bare, x), expected)
    except (AssertionError, AttributeError, RuntimeError, TypeError):
        return False
    return True


def bind_mlp(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    """Binds an MLP of Transformers whose gate and up projections are one layer, as Phi-4's are.

    vLLM gives its gated activation only to the MLPs whose two projections it joins itself.
    """
    parts = {name for name, _ in layer.named_children()}
    if parts != {"gate_up_proj", "activation_fn", "down_proj"} or not _is_swiglu(layer):
        return None
    op = GatedActivationOp("silu")
    del layer.activation_fn
    Rebinding.TRANSFORMERS_MLP.install(layer, lambda x: layer.down_proj(op(layer.gate_up_proj(x))))
    return _binding(op, dtype)
