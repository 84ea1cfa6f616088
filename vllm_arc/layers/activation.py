"""Gated activations."""

from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul

from vllm_arc import compat
from vllm_arc.layers.report import Served
from vllm_arc.ops.activation import gated_activation
from vllm_arc.ops.tensors import suffix


def bind(layer: Any, dtype: torch.dtype) -> Served | None:
    if type(layer) is SiluAndMul:
        activation = "silu"
    elif type(layer) is GeluAndMul:
        activation = "gelu_tanh" if layer.approximate == "tanh" else "gelu"
    else:
        return None
    compat.set_forward(layer, partial(gated_activation, activation=activation))
    return Served(f"{activation}-and-mul", [f"gated_activation_{suffix(dtype)}_8"])
