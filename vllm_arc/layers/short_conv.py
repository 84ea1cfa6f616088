"""The gated short convolutions of LFM2 and its successors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from vllm_arc.attention.recurrent_backend import ShortConvBackend
from vllm_arc.device.graphs import between_pieces
from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.rebinding import Rebinding
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.short_conv import short_conv


@dataclass(eq=False)
class ShortConvOp(LayerOp):
    """Computes all that lies between a layer's input projection and its output projection."""

    layer: Any
    weights: Tensor  # [taps, channels]
    bias: Tensor  # [channels]

    def run(self, projected: Tensor) -> Tensor:
        """Maps [tokens, B + C + x] to [tokens, channels]."""
        (out,) = self.empty_outputs(projected)
        between_pieces(self.advance, out, projected)
        return out

    def empty_outputs(self, projected: Tensor) -> list[Tensor]:
        return [projected.new_empty((projected.shape[0], len(self.bias)))]

    def advance(self, out: Tensor, projected: Tensor) -> None:
        batch = (get_forward_context().attn_metadata or {}).get(self.layer.prefix)
        if batch is None:  # vLLM's profiling run has no KV cache yet
            out.zero_()
        else:
            short_conv(out, projected, self.weights, self.bias, self.layer.kv_cache[0], batch)


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    if type(layer).__name__ != "ShortConv":
        return None
    weights, bias = layer.conv.weight.data[:, 0].T.contiguous(), layer.conv.bias
    op = ShortConvOp(layer, weights, torch.zeros_like(weights[0]) if bias is None else bias.data)
    del layer.conv

    def forward(hidden_states: Tensor, output: Tensor) -> None:
        output.copy_(layer.out_proj(op(layer.in_proj(hidden_states)[0]))[0])

    Rebinding.SHORT_CONV.install(layer, forward)
    Rebinding.RECURRENT_BACKEND.install(layer, lambda: ShortConvBackend)
    # A prefill stores only its last state, so the scheduler must end it at a block's end.
    Rebinding.SHORT_CONV_CHECKPOINTS.install(layer, lambda: None)
    kernels = [instance_name("short_conv", dtype)]
    return LayerBinding("short convolution", kernels, op=op, repacked=True)
