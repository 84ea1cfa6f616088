"""The inputs of a separate draft model's first pass (csrc/runner/drafters.hpp)."""

from typing import Any

from torch import Tensor

from vllm_arc.ops.row_launch import launch_groups


def prepare_prefill_inputs(
    input_buffers: Any,
    input_batch: Any,
    last_sampled: Tensor,  # [max_num_reqs, 1]
    num_rejected: Tensor,  # [num_reqs]
    expanded_input_ids: Tensor,  # [max_num_tokens + max_num_reqs]
    expanded_positions: Tensor,  # like expanded_input_ids
    last_token_indices: Tensor,  # [max_num_reqs]
    max_num_reqs: int,
    max_model_len: int,
) -> int:
    """Appends each request's newest token to its accepted ones, and returns the pass's tokens."""
    launch_groups(
        "extend_inputs",
        input_batch.num_reqs + 1,
        extended=expanded_input_ids,
        extended_positions=expanded_positions,
        extended_cu_q_lens=input_buffers.query_start_loc,
        extended_lens=input_buffers.seq_lens,
        last_indices=last_token_indices,
        idx_mapping=input_batch.idx_mapping,
        cu_q_lens=input_batch.query_start_loc,
        seq_lens=input_batch.seq_lens,
        input_ids=input_batch.input_ids,
        positions=input_batch.positions,
        rejected=num_rejected,
        last_sampled=last_sampled,
        requests=input_batch.num_reqs,
        capacity=max_num_reqs,
        longest=max_model_len,
    )
    return input_batch.num_tokens + input_batch.num_reqs
