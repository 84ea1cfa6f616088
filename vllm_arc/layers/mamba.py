"""The Mamba-2 layers of Nemotron-H, Granite 4 and every other model with vLLM's MambaMixer2."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context

from vllm_arc.attention.recurrent_backend import Mamba2Backend
from vllm_arc.device.graphs import between_pieces
from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.rebinding import Rebinding
from vllm_arc.ops import mamba


@dataclass(eq=False)
class MambaOp(LayerOp):
    """Computes all that lies between a layer's input projection and its output projection.

    That is the causal convolution, the selective state update and the gated RMSNorm.
    """

    layer: Any
    params: mamba.MambaParams
    norm: mamba.GatedNorm
    max_sequences: int
    communicator: Any = None  # set if the norm's one group is spread over the ranks

    def run(self, projected: Tensor) -> Tensor:
        """Maps [tokens, z + x + B + C + dt] to [tokens, heads * head_size]."""
        (out,) = self.empty_outputs(projected)
        between_pieces(self.advance, out, projected)
        if ranks := self.communicator:
            mamba.gated_norm(out, projected, self.norm, 1, ranks.all_reduce, ranks.world_size)
        return out

    def empty_outputs(self, projected: Tensor) -> list[Tensor]:
        return [projected.new_empty((projected.shape[0], self.params.width))]

    def advance(self, out: Tensor, projected: Tensor) -> None:
        """Fills `out`, and moves each request's conv state and recurrent state past its tokens."""
        batch = (get_forward_context().attn_metadata or {}).get(self.layer.prefix)
        if batch is None:  # vLLM's profiling run has no KV cache yet
            mamba.chunk_scratch(out.zero_(), self.params, min(self.max_sequences, len(out)))
            return
        norm = None if self.communicator else self.norm
        conv_states, states = self.layer.kv_cache
        mamba.mamba2(out, projected, conv_states, states, batch, self.params, norm)


def _op_of(layer: Any, dtype: torch.dtype) -> MambaOp:
    # vLLM's layer ignores the config's limits of dt and its order of the gate and the norm.
    text, conv, norm = layer.model_config.hf_text_config, layer.conv1d, layer.norm
    weight = conv.weight.data[:, 0].T.to(dtype).contiguous()
    dt_min, dt_max = getattr(text, "time_step_limit", None) or (0.0, math.inf)
    params = mamba.MambaParams(
        layer.n_groups // layer.tp_size,
        layer.head_dim,
        layer.ssm_state_size,
        weight,
        torch.zeros_like(weight[0]) if conv.bias is None else conv.bias.data.to(dtype),
        -layer.A.data.float(),
        layer.dt_bias.data.float(),
        layer.D.data.float(),
        (dt_min, dt_max),
    )
    gated_norm = mamba.GatedNorm(
        norm.weight.data.to(dtype) if norm.use_rms_norm else None,
        norm.variance_epsilon,
        bool(getattr(text, "mamba_norm_before_gate", False)),
    )
    spread = norm.use_rms_norm and norm.n_groups < layer.tp_size
    sequences = get_current_vllm_config().scheduler_config.max_num_seqs
    communicator = get_tp_group().device_communicator if spread else None
    return MambaOp(layer, params, gated_norm, sequences, communicator)


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    if type(layer).__name__ != "MambaMixer2":
        return None
    op = _op_of(layer, dtype)
    del layer.conv1d, layer.conv_weights, layer.norm

    def forward(hidden_states: Tensor, mup_vector: Tensor | None = None) -> Tensor:
        projected = layer.in_proj(hidden_states)[0]
        if mup_vector is not None:
            op.note_fallback("the multipliers of a Mamba-2 projection")
            projected = projected * mup_vector
        return layer.out_proj(op(projected))[0]

    Rebinding.MAMBA.install(layer, forward)
    Rebinding.RECURRENT_BACKEND.install(layer, lambda: Mamba2Backend)
    # A prefill stores only its last state, so the scheduler must end it at a block's end.
    Rebinding.MAMBA_CHECKPOINTS.install(layer, lambda: None)
    names = mamba.kernel_names(dtype, layer.ssm_state_size, 1 + layer.num_spec)
    return LayerBinding("Mamba-2", names, op=op, repacked=True)
