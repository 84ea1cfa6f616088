"""RMSNorm and Gemma's form of it."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.ops import norm
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.patches import on_demand

# By the function that defines the layer, so that a subclass that changes it is left alone.
_WEIGHT_OFFSETS = {RMSNorm.forward_native: 0.0, GemmaRMSNorm.forward_native: 1.0}


@dataclass(eq=False)
class RMSNormOp(LayerOp):
    """Of x; or of x and a residual, and then it gives their sum too."""

    weight: torch.Tensor | None
    epsilon: float
    weight_offset: float

    def run(self, *inputs: torch.Tensor) -> Any:
        if len(inputs) == 1:
            return norm.rms_norm(inputs[0], self.weight, self.epsilon, self.weight_offset)
        return norm.add_rms_norm(
            inputs[0], inputs[1], self.weight, self.epsilon, self.weight_offset
        )


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    offset = _WEIGHT_OFFSETS.get(getattr(type(layer), "forward_native", None))
    weighted = getattr(layer, "has_weight", True)
    if offset is None or getattr(layer, "variance_size_override", None):
        return None
    if weighted and layer.weight.dtype != dtype:
        return None
    op = RMSNormOp(layer.weight.data if weighted else None, layer.variance_epsilon, offset)

    def forward(x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        # A few models keep their residual stream in float32.
        if x.dtype != dtype or (residual is not None and residual.dtype != dtype):
            op.note_fallback("RMSNorm of float32 inputs")
            return layer.forward_native(x, residual)
        return op(x) if residual is None else op(x, residual)

    on_demand.set_forward(layer, forward)
    run = 1 if layer.weight.shape[0] % 8 else 8
    return LayerBinding(
        "Gemma RMSNorm" if offset else "RMSNorm", [instance_name("rms_norm", dtype, run=run)], op=op
    )
