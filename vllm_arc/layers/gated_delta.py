"""The gated delta net layers of Qwen3.5 and Qwen3-Next."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from vllm_arc.attention.gated_delta_backend import GatedDeltaBackend
from vllm_arc.device.graphs import between_pieces
from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.ops.gated_delta import GatedDeltaParams, chunk_scratch, gated_delta, kernel_names


@dataclass(eq=False)
class GatedDeltaOp(LayerOp):
    """Of a token's two projections."""

    layer: Any
    rule: GatedDeltaParams

    def run(self, *inputs: Tensor) -> Tensor:
        (out,) = self.empty_outputs(*inputs)
        between_pieces(self.advance, out, *inputs)
        return out

    def empty_outputs(self, *inputs: Tensor) -> list[Tensor]:
        return [inputs[0].new_empty((inputs[0].shape[0], self.rule.width))]

    def advance(self, out: Tensor, projected: Tensor, gate_inputs: Tensor) -> None:
        batch = (get_forward_context().attn_metadata or {}).get(self.layer.prefix)
        if batch is None:  # measuring memory, before there is a cache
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

    layer.forward = forward
    layer.get_attn_backend = lambda: GatedDeltaBackend
    return LayerBinding("gated delta net", kernel_names(dtype), op=op, repacked=True)
