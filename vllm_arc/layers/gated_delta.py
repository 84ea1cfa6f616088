"""The gated delta net layers of Qwen3.5 and Qwen3-Next."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from vllm_arc.attention.recurrent_backend import GatedDeltaBackend
from vllm_arc.device.graphs import between_pieces
from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.rebinding import Rebinding
from vllm_arc.ops.gated_delta import GatedDeltaParams, chunk_scratch, gated_delta, kernel_names


@dataclass(eq=False)
class GatedDeltaOp(LayerOp):
    """Computes all that lies between a layer's input projections and its output projection.

    That is the causal convolution, the gated delta rule and the gated RMSNorm.
    """

    layer: Any
    rule: GatedDeltaParams

    def run(
        self,
        projected: Tensor,  # [tokens, q + k + v + z], from in_proj_qkvz
        gate_inputs: Tensor,  # [tokens, 2 * value_heads], from in_proj_ba
    ) -> Tensor:
        """Returns [tokens, value_heads * head_size]."""
        (out,) = self.empty_outputs(projected, gate_inputs)
        between_pieces(self.advance, out, projected, gate_inputs)
        return out

    def empty_outputs(self, projected: Tensor, gate_inputs: Tensor) -> list[Tensor]:
        return [projected.new_empty((projected.shape[0], self.rule.width))]

    def advance(self, out: Tensor, projected: Tensor, gate_inputs: Tensor) -> None:
        """Fills `out`, and moves each request's conv state and recurrent state past its tokens."""
        batch = (get_forward_context().attn_metadata or {}).get(self.layer.prefix)
        if batch is None:  # vLLM's profiling run has no KV cache yet
            most = self.layer.vllm_config.scheduler_config.max_num_seqs
            chunk_scratch(out.zero_(), self.rule, min(most, len(out)))
            return
        conv_states, states = self.layer.kv_cache
        gated_delta(out, projected, gate_inputs, conv_states, states, batch, self.rule)


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    if type(layer).__name__ != "QwenGatedDeltaNetAttention":
        return None
    rule = GatedDeltaParams(
        layer.num_k_heads // layer.tp_size,
        layer.head_k_dim,
        layer.conv1d.weight.data[:, 0].T.to(dtype).contiguous(),
        layer.A_log.data.float().exp(),
        layer.dt_bias.data.float(),
        layer.norm.weight.data.to(dtype),
        layer.norm.eps,
        layer.gqa_interleaved_layout,
        layer.norm.activation == "sigmoid",
        layer.beta_scale,
    )
    op = GatedDeltaOp(layer, rule)
    del layer.conv1d, layer.norm, layer.chunk_gated_delta_rule

    def forward(hidden_states: Tensor) -> Tensor:
        mixed = op(layer.in_proj_qkvz(hidden_states)[0], layer.in_proj_ba(hidden_states)[0])
        return layer.out_proj(mixed)[0]

    Rebinding.GATED_DELTA.install(layer, forward)
    Rebinding.RECURRENT_BACKEND.install(layer, lambda: GatedDeltaBackend)
    names = kernel_names(dtype, 1 + layer.vllm_config.num_speculative_tokens)
    return LayerBinding("gated delta net", names, op=op, repacked=True)
