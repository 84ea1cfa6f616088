"""The parts of drafters that are no ordinary layers.

For DFlash's, vLLM would call its compiled kernels or Triton directly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3Model
from vllm.model_executor.models.qwen3_dflash2 import CandidateSelector, DFlashGroupedConv

from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.linear import LinearOp
from vllm_arc.layers.rebinding import Rebinding
from vllm_arc.ops import dflash
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.linear import linear
from vllm_arc.quantization.weights import dense_weight


@dataclass(eq=False)
class BlockConvolutionOp(LayerOp):
    """Convolves along the tokens of each block."""

    block: int

    def run(
        self,
        x: Tensor,  # [tokens, hidden]
        weights: Tensor,  # [taps, hidden]
        terms: Tensor,  # [tokens, taps, groups]
    ) -> Tensor:
        return dflash.block_convolution(x, weights, terms, self.block)

    def empty_outputs(self, x: Tensor, *_: Tensor) -> list[Tensor]:
        return super().empty_outputs(x)


def _store_context(
    model: Any,
    states: Tensor,  # [tokens, hidden]: the target's hidden states, combined
    positions: Tensor,  # [tokens]
    slots: Tensor | Sequence[Tensor] | None = None,  # [tokens], or that for each layer
) -> None:
    """Writes every layer's keys and values of the context. Without slots, it only computes them."""
    blocks = [layer.self_attn for layer in model.layers]
    normed = model.hidden_norm(states)
    # vLLM stacks the layers' K and V weights if they are not quantized.
    if model._fused_kv_weight is None:
        projected = [block.qkv_proj(normed)[0][:, block.q_size :] for block in blocks]
    else:
        stacked = linear(normed, model._fused_kv_weight, model._fused_kv_bias)
        projected = list(stacked.chunk(len(blocks), 1))
    layer_slots = slots if isinstance(slots, Sequence) else [slots] * len(blocks)
    for block, both, own in zip(blocks, projected, layer_slots, strict=True):
        keys, values = both.unflatten(1, (2, -1, block.head_dim)).unbind(1)
        keys, _ = block.rotary_emb(positions, block.k_norm(keys))
        values = values if block.v_scale is None else values * block.v_scale
        if own is not None:
            block.attn.impl.do_kv_cache_update(block.attn, keys, values, block.attn.kv_cache, own)


def _score_candidates(
    selector: Any, candidates: Tensor, logits: Tensor, states: Tensor, anchors: Tensor
) -> Tensor:
    codes = selector.predecessor_codebook.data, selector.successor_codebook.data
    hidden = selector.hidden_projection(states)
    return dflash.score_edges(*codes, candidates, logits, hidden, anchors)


def _bind_glm_mtp(layer: Any) -> LayerBinding:
    """vLLM clears the first position's embedding by assigning through a mask. Only for CUDA does
    torch do that without reading the mask back to the host, which a graph cannot hold."""
    weight = dense_weight(layer.eh_proj.weight.data)
    project = LinearOp([weight], None)
    del layer.eh_proj

    def forward(
        input_ids: Tensor, positions: Tensor, previous: Tensor, embedded: Tensor, step: int = 0
    ) -> tuple[Tensor, Tensor]:
        embedded = embedded.masked_fill(positions[:, None] == 0, 0)
        joined = project(torch.cat([layer.enorm(embedded), layer.hnorm(previous)], dim=1))
        normed, _ = layer.shared_head.norm(*layer.mtp_block(positions, joined, None))
        return normed, normed

    Rebinding.GLM_MTP.install(layer, forward)
    note = "torch's own operations to join the embedding and the hidden state"
    return LayerBinding("MTP projection", weight.kernel_names, note, project, weight.nbytes)


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    if type(layer).__name__ == "Glm4MoeLiteMultiTokenPredictorLayer":
        return _bind_glm_mtp(layer)
    if isinstance(layer, DFlashQwen3Model):
        Rebinding.DFLASH_CONTEXT.install(layer, partial(_store_context, layer))
        return LayerBinding("DFlash's context", [], "the kernels of the drafter's own layers")
    if isinstance(layer, DFlashGroupedConv):
        op = BlockConvolutionOp(layer.block_size)
        Rebinding.DFLASH_CONVOLUTION.install(
            layer, lambda x, terms, side: op(x, layer.base_kernel[side], terms)
        )
        return LayerBinding("block convolution", [instance_name("block_convolution", dtype)], op=op)
    if isinstance(layer, CandidateSelector):
        Rebinding.DFLASH_SELECTOR.install(layer, partial(_score_candidates, layer))
        return LayerBinding("candidate selector", [instance_name("score_edges", dtype)])
    if getattr(layer, "masked_embedding", None) is not None:
        return LayerBinding("drafter's head of centroids", [], "torch's own operations")
    if getattr(layer, "draft_id_to_target_id", None) is not None:
        return LayerBinding("drafter's map to the whole vocabulary", [], "torch's own operations")
    return None
