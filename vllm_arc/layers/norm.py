"""RMSNorm and Gemma's form of it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.rebinding import Rebinding
from vllm_arc.ops import norm
from vllm_arc.ops.kernel_lookup import instance_name

# The keys are the functions that define the layers, so a subclass that overrides one is left alone.
_WEIGHT_OFFSETS = {RMSNorm.forward_native: 0.0, GemmaRMSNorm.forward_native: 1.0}


@dataclass(eq=False)
class RMSNormOp(LayerOp):
    """Normalizes the last dimension, and multiplies it by weight + weight_offset."""

    weight: Tensor | None  # [width]
    epsilon: float
    weight_offset: float

    def run(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """Returns norm(x), or (norm(x + residual), x + residual). All are [..., width]."""
        if residual is None:
            return norm.rms_norm(x, self.weight, self.epsilon, self.weight_offset)
        return norm.add_rms_norm(x, residual, self.weight, self.epsilon, self.weight_offset)


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    offset = _WEIGHT_OFFSETS.get(getattr(type(layer), "forward_native", None))
    weighted = getattr(layer, "has_weight", True)
    if offset is None or getattr(layer, "variance_size_override", None):
        return None
    if weighted and layer.weight.dtype != dtype:
        return None
    op = RMSNormOp(layer.weight.data if weighted else None, layer.variance_epsilon, offset)

    def forward(x: Tensor, residual: Tensor | None = None) -> Any:
        # A few models keep their residual stream in float32.
        if x.dtype != dtype or (residual is not None and residual.dtype != dtype):
            op.note_fallback("RMSNorm of float32 inputs")
            return layer.forward_native(x, residual)
        return op(x, residual)

    Rebinding.RMS_NORM.install(layer, forward)
    run = 1 if layer.weight.shape[0] % 8 else 8
    return LayerBinding(
        "Gemma RMSNorm" if offset else "RMSNorm", [instance_name("rms_norm", dtype, run=run)], op=op
    )
