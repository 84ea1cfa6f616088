"""Builds a step's inputs from per-request state, and folds its results back in.

The kernels are in csrc/runner/batch.hpp and speculation.hpp.
"""

import torch
from torch import Tensor

from vllm_arc.ops.row_launch import launch_groups, launch_per_request


def prepare_prefill_inputs(
    input_ids: Tensor,  # [num_tokens]
    next_prefill_tokens: Tensor,  # [lookahead, max_num_reqs]
    idx_mapping: Tensor,  # [num_reqs]
    query_start_loc: Tensor,  # [num_reqs + 1]
    all_token_ids: Tensor,  # [max_num_reqs, max_model_len]
    prefill_len: Tensor,  # [max_num_reqs]
    num_computed_tokens: Tensor,  # [max_num_reqs]
) -> None:
    """Writes the prompt tokens of prefilling requests, and those that follow this chunk."""
    launch_groups(
        "prefill_inputs",
        idx_mapping.shape[0],
        input_ids=input_ids,
        upcoming=next_prefill_tokens,
        idx_mapping=idx_mapping,
        cu_q_lens=query_start_loc,
        history=all_token_ids,
        prefill_lens=prefill_len,
        computed=num_computed_tokens,
        upcoming_stride=next_prefill_tokens.stride(0),
        history_stride=all_token_ids.stride(0),
        lookahead=next_prefill_tokens.shape[0],
    )


def prepare_pos_seq_lens(
    idx_mapping: Tensor,  # [num_reqs]
    query_start_loc: Tensor,  # [num_reqs + 1]
    num_computed_tokens: Tensor,  # [max_num_reqs]
    pos: Tensor,  # [num_tokens]
    seq_lens: Tensor,  # [max_num_reqs]
) -> None:
    """Writes each token's position and each request's length. Spare rows get length zero."""
    launch_groups(
        "positions",
        max(idx_mapping.shape[0], 1),
        positions=pos,
        seq_lens=seq_lens,
        idx_mapping=idx_mapping,
        cu_q_lens=query_start_loc,
        computed=num_computed_tokens,
        requests=idx_mapping.shape[0],
        capacity=seq_lens.shape[0],
    )


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,  # [num_tokens]
    idx_mapping: Tensor,  # [num_reqs]
    last_sampled_tokens: Tensor,  # [max_num_reqs, 1]
    query_start_loc: Tensor,  # [num_reqs + 1]
    seq_lens: Tensor,  # [num_reqs]
    prefill_len: Tensor,  # [max_num_reqs]
    draft_tokens: Tensor,  # [max_num_reqs, num_speculative_steps]
    cu_num_logits: Tensor,  # [num_reqs + 1]
    num_logits: int,
    num_new_sampled_tokens: int = 1,
) -> Tensor:
    """Writes each decoding request's last token and drafts into `input_ids`.

    Returns the indices [num_logits] of the tokens that need logits.
    """
    logits_indices = input_ids.new_empty(num_logits, dtype=torch.int64)
    launch_per_request(
        "decode_inputs",
        idx_mapping,
        input_ids=input_ids,
        logits_indices=logits_indices,
        last_sampled=last_sampled_tokens,
        drafts=draft_tokens,
        cu_q_lens=query_start_loc,
        seq_lens=seq_lens,
        prefill_lens=prefill_len,
        cu_logits=cu_num_logits,
        drafts_stride=draft_tokens.stride(0),
        sampled_per_step=num_new_sampled_tokens,
    )
    return logits_indices


def get_num_sampled_and_rejected(
    num_sampled: Tensor,  # [num_reqs]
    seq_lens: Tensor,  # [num_reqs]
    cu_num_logits: Tensor,  # [num_reqs + 1]
    idx_mapping: Tensor,  # [num_reqs]
    prefill_len: Tensor,  # [max_num_reqs]
) -> tuple[Tensor, Tensor]:
    """Returns both counts, [num_reqs] each. They are zero for a request in mid-prompt."""
    rejected = torch.empty_like(num_sampled)
    launch_per_request(
        "count_sampled",
        idx_mapping,
        sampled=num_sampled,
        rejected=rejected,
        seq_lens=seq_lens,
        prefill_lens=prefill_len,
        cu_logits=cu_num_logits,
    )
    return num_sampled, rejected


def post_update(
    idx_mapping: Tensor,  # [num_reqs]
    num_computed_tokens: Tensor,  # [max_num_reqs]
    last_sampled_tokens: Tensor,  # [max_num_reqs, 1]
    output_bin_counts: Tensor | None,  # [max_num_reqs, vocab_size]
    sampled_tokens: Tensor,  # [num_reqs, max_sampled]
    num_sampled: Tensor,  # [num_reqs]
    num_rejected: Tensor,  # [num_reqs]
    query_start_loc: Tensor | None,  # [num_reqs + 1]
    all_token_ids: Tensor,  # [max_num_reqs, max_model_len]
    total_len: Tensor,  # [max_num_reqs]
    draft_tokens: Tensor | None = None,
    draft_tokens_out: Tensor | None = None,
) -> None:
    """Appends the sampled tokens to each request's state, and advances its computed length."""
    if draft_tokens is not None:
        raise NotImplementedError("vllm-arc does not relay drafts between pipeline stages.")
    launch_per_request(
        "post_update",
        idx_mapping,
        computed=num_computed_tokens,
        last_sampled=last_sampled_tokens,
        history=all_token_ids,
        history_lens=total_len,
        output_counts=output_bin_counts,
        tokens=sampled_tokens,
        sampled=num_sampled,
        rejected=num_rejected,
        cu_q_lens=query_start_loc,
        history_stride=all_token_ids.stride(0),
        counts_stride=0 if output_bin_counts is None else output_bin_counts.stride(0),
        tokens_stride=sampled_tokens.stride(0),
    )


def post_update_num_computed_tokens(
    idx_mapping: Tensor,  # [num_reqs]
    num_computed_tokens: Tensor,  # [max_num_reqs]
    query_start_loc: Tensor,  # [num_reqs + 1]
) -> None:
    """Advances each request's computed length by this step's tokens, when none was sampled."""
    launch_per_request(
        "post_update",
        idx_mapping,
        computed=num_computed_tokens,
        cu_q_lens=query_start_loc,
        history_stride=0,
        counts_stride=0,
        tokens_stride=0,
    )


def expand_idx_mapping(
    idx_mapping: Tensor,  # [num_reqs]
    total_num_logits: int,
    cu_num_logits: Tensor,  # [num_reqs + 1]
    max_expand_len: int,
) -> tuple[Tensor, Tensor]:
    """Returns, for each row of logits, its request slot and the number of drafts before it."""
    owners, depths = (
        idx_mapping.new_empty(total_num_logits),
        cu_num_logits.new_empty(total_num_logits),
    )
    launch_per_request(
        "expand_rows", idx_mapping, owners=owners, depths=depths, cu_logits=cu_num_logits
    )
    return owners, depths
