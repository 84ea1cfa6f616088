"""The inputs and outputs of draft verification (csrc/runner/speculation.hpp)."""

from torch import Tensor

from vllm_arc.ops.row_launch import launch_per_request
from vllm_arc.worker.logits_rows import logits_rows


def gather_draft_sampled(
    input_ids: Tensor,  # [num_tokens]
    positions: Tensor,  # [num_tokens]
    logits_indices: Tensor,  # [num_logits]
    expanded_idx_mapping: Tensor,  # [num_logits]
    expanded_local_pos: Tensor,  # [num_logits]
    prefill_len: Tensor,  # [max_num_reqs]
) -> tuple[Tensor, Tensor]:
    """Returns the input token and the position of each row of logits."""
    inputs, input_positions = (x.new_empty(logits_indices.shape) for x in (input_ids, positions))
    launch_per_request(
        "gather_drafts",
        expanded_idx_mapping,
        inputs=inputs,
        input_positions=input_positions,
        depths=expanded_local_pos,
        logits_indices=logits_indices,
        input_ids=input_ids,
        positions=positions,
        prefill_lens=prefill_len,
    )
    return inputs, input_positions


def _flatten_sampled_kernel(
    flat_sampled_ptr: Tensor,  # [num_logits]
    sampled_ptr: Tensor,  # [num_reqs, max_sampled]
    sampled_stride: int,
    num_sampled_ptr: Tensor,  # [num_reqs]
    cu_num_logits_ptr: Tensor,  # [num_reqs + 1]
    **_: object,
) -> None:
    """Scatters the accepted tokens to their rows of logits. The output starts as zeros."""
    rows, depths = logits_rows(cu_num_logits_ptr, sampled_ptr.shape[1])
    flat_sampled_ptr.index_add_(
        0, rows.flatten(), (sampled_ptr * (depths < num_sampled_ptr[:, None])).flatten()
    )
