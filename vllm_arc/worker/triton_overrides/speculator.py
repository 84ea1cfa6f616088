"""The inputs of a multi-token prediction (MTP) head's passes (csrc/runner/speculation.hpp)."""

from typing import Any

from torch import Tensor

from vllm_arc.ops.row_launch import launch_groups, launch_per_request


def prepare_prefill_inputs(
    last_token_indices: Tensor,
    current_draft_step: Tensor,
    input_buffers: Any,
    input_batch: Any,
    num_sampled: Tensor,  # [num_reqs]
    num_rejected: Tensor,  # [num_reqs]
    last_sampled: Tensor,  # [max_num_reqs, 1]
    next_prefill_tokens: Tensor,  # [lookahead, max_num_reqs]
    max_num_reqs: int,
) -> Tensor:
    """Writes the inputs of the head's first pass: the step's tokens, shifted by one.

    Returns `last_token_indices`, filled with the token of each request that drafts.
    """
    launch_groups(
        "shift_inputs",
        input_batch.num_reqs,
        shifted=input_buffers.input_ids,
        shifted_positions=input_buffers.positions,
        last_indices=last_token_indices,
        draft_step=current_draft_step,
        idx_mapping=input_batch.idx_mapping,
        cu_q_lens=input_batch.query_start_loc,
        input_ids=input_batch.input_ids,
        positions=input_batch.positions,
        sampled=num_sampled,
        rejected=num_rejected,
        last_sampled=last_sampled,
        upcoming=next_prefill_tokens,
    )
    return last_token_indices


def _prepare_decode_inputs_kernel(
    draft_tokens_ptr: Tensor,  # [num_reqs]
    draft_tokens_stride: int,
    target_seq_lens_ptr: Tensor,  # [num_reqs]
    num_rejected_ptr: Tensor,  # [num_reqs]
    input_ids_ptr: Tensor,
    positions_ptr: Tensor,
    sample_src_positions_ptr: Tensor,
    query_start_loc_ptr: Tensor,  # [num_reqs + 1]
    seq_lens_ptr: Tensor,
    max_model_len: int,
    max_num_reqs: int,
    ADVANCE_DRAFT_POSITIONS: bool = True,
    **_: object,
) -> None:
    """Makes each request's first draft the input of the head's second pass."""
    launch_per_request(
        "feed_draft",
        draft_tokens_ptr.shape[0],
        input_ids=input_ids_ptr,
        positions=positions_ptr,
        seq_lens=seq_lens_ptr,
        cu_q_lens=query_start_loc_ptr,
        noise_positions=sample_src_positions_ptr,
        newest=draft_tokens_ptr,
        known_lens=target_seq_lens_ptr,
        rejected=num_rejected_ptr,
        drafts_stride=0,
        newest_stride=draft_tokens_stride,
        longest=max_model_len,
        advance=ADVANCE_DRAFT_POSITIONS,
    )


def update_draft_inputs(
    draft_tokens: Tensor,  # [num_reqs]
    current_draft_step: Tensor,
    hidden_states: Tensor,
    output_draft_tokens: Tensor,  # [max_num_reqs, num_speculative_steps]
    next_input_hidden_states: Tensor,
    input_buffers: Any,
    sample_src_positions: Tensor,
    num_reqs: int,
    max_model_len: Tensor,
    num_speculative_steps: int,
    advance_draft_positions: bool = True,
) -> None:
    """Stores each request's newest draft, and makes it the input of the head's next pass."""
    next_input_hidden_states[:num_reqs] = hidden_states[:num_reqs]
    launch_per_request(
        "feed_draft",
        num_reqs,
        input_ids=input_buffers.input_ids,
        positions=input_buffers.positions,
        seq_lens=input_buffers.seq_lens,
        cu_q_lens=input_buffers.query_start_loc,
        noise_positions=sample_src_positions,
        drafts=output_draft_tokens,
        draft_step=current_draft_step,
        newest=draft_tokens,
        known_lens=input_buffers.seq_lens,
        limit=max_model_len,
        drafts_stride=output_draft_tokens.stride(0),
        newest_stride=1,
        longest=0,
        advance=advance_draft_positions,
    )
