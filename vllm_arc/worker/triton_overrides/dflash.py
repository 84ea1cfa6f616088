"""The inputs of DFlash's pass, and DFlash2's choice of drafts (csrc/runner/drafters.hpp)."""

from typing import Any

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.ops import sampling
from vllm_arc.ops.row_launch import launch_groups


def prepare_dflash_inputs(
    input_buffers: Any,
    query_slot_mapping: Tensor,  # [max_num_tokens]
    context_positions: Tensor,  # [max_num_tokens]
    context_slot_mapping: Tensor,  # [max_num_tokens]
    sample_indices: Tensor,  # [max_num_reqs * num_speculative_steps]
    sample_pos: Tensor,  # like sample_indices
    sample_idx_mapping: Tensor,  # like sample_indices
    temperature: Tensor,  # [max_num_reqs]
    seeds: Tensor,  # [max_num_reqs]
    input_batch: Any,
    num_sampled: Tensor,  # [num_reqs]
    num_rejected: Tensor,  # [num_reqs]
    last_sampled: Tensor,  # [max_num_reqs, 1]
    next_prefill_tokens: Tensor,  # [lookahead, max_num_reqs]
    input_temperature: Tensor,  # [max_num_reqs]
    input_seeds: Tensor,  # [max_num_reqs]
    block_table: Tensor,  # [max_num_reqs, pages]
    block_size: int,
    block_stride: int,
    cp_rank: int,
    cp_size: int,
    cp_interleave: int,
    parallel_drafting_token_id: int,
    num_query_per_req: int,
    num_speculative_steps: int,
    max_num_reqs: int,
    max_num_tokens: int,
    max_model_len: int,
    sample_from_anchor: bool = False,
    num_reqs_override: int | None = None,
) -> None:
    """Writes the context's slots and each request's block of queries, for one KV cache group.

    `num_query_per_req` already tells whether the anchor gives a draft.
    """
    requests = num_reqs_override or input_batch.num_reqs
    launch_groups(
        "block_inputs",
        requests + 1,
        context_positions=context_positions,
        context_slots=context_slot_mapping,
        block_ids=input_buffers.input_ids,
        block_positions=input_buffers.positions,
        block_slots=query_slot_mapping,
        is_padding=input_buffers.is_padding,
        block_cu_q_lens=input_buffers.query_start_loc,
        block_lens=input_buffers.seq_lens,
        draft_queries=sample_indices,
        draft_positions=sample_pos,
        draft_owners=sample_idx_mapping,
        own_temperatures=temperature,
        own_seeds=seeds,
        idx_mapping=input_batch.idx_mapping,
        cu_q_lens=input_batch.query_start_loc,
        positions=input_batch.positions,
        sampled=num_sampled,
        rejected=num_rejected,
        last_sampled=last_sampled,
        upcoming=next_prefill_tokens,
        temperatures=input_temperature,
        seeds=input_seeds,
        page_table=block_table,
        table_stride=block_table.stride(0),
        page_size=block_size,
        page_stride=block_stride,
        mask_token=parallel_drafting_token_id,
        block=num_query_per_req,
        drafts=num_speculative_steps,
        requests=requests,
        capacity=max_num_reqs,
        tokens=input_batch.num_tokens,
        token_capacity=max_num_tokens,
        longest=max_model_len,
    )


def _topk(
    scores: Tensor,  # [rows, vocab_size]
    k: int,
) -> tuple[Tensor, Tensor]:
    """Returns DFlash2's candidates: each row's `k` largest scores in float32, and their tokens."""
    any_token = scores.new_zeros(len(scores), dtype=torch.int64)
    tokens, values, _ = sampling.top_logprobs(scores, any_token, k, normalize=False)
    return values[:, 1:].contiguous(), tokens[:, 1:]


def _selector_walk_kernel(
    grid: tuple[int],
    scores_ptr: Tensor,  # [num_reqs, num_steps, top_k, top_k]
    candidate_ptr: Tensor,  # [num_reqs, num_steps, top_k]
    sample_pos_ptr: Tensor,  # [max_num_reqs * num_steps]
    req_state_ptr: Tensor,  # like sample_pos_ptr
    temperature_ptr: Tensor,  # [max_num_reqs]
    seeds_ptr: Tensor,  # [max_num_reqs]
    tokens_ptr: Tensor,  # [max_num_reqs, num_steps]
    realized_scores_ptr: Tensor,
    num_steps: int,
    top_k: int,
    SAMPLE_PROBABILISTIC: bool,
    **_: object,
) -> None:
    """Writes each request's drafts. The grid is (num_reqs,)."""
    device = current_device()
    device.kernels["walk_candidates"].launch(
        grid[0],
        device.manifest.subgroup_size,
        tokens=tokens_ptr,
        scores=scores_ptr,
        candidates=candidate_ptr,
        draft_positions=sample_pos_ptr,
        draft_owners=req_state_ptr,
        temperatures=temperature_ptr if SAMPLE_PROBABILISTIC else None,
        seeds=seeds_ptr,
        drafts=num_steps,
        width=top_k,
    )
