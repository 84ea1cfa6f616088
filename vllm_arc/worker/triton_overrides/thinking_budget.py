"""Ends a request's reasoning section when its token budget is spent."""

from torch import Tensor

from vllm_arc.ops.sampling import launch_on_logits


def apply_thinking_budget(
    logits: Tensor,  # [num_logits, vocab_size]
    req_ids: Tensor,
    expanded_idx_mapping: Tensor,  # [num_logits]
    thinking_token_budget: Tensor,  # [max_num_reqs]
    all_token_ids: Tensor,  # [max_num_reqs, max_model_len]
    total_len: Tensor,  # [max_num_reqs]
    input_ids: Tensor,  # [num_logits]
    expanded_local_pos: Tensor,  # [num_logits]
    cached_last_start: Tensor,
    cached_last_end: Tensor,
    cached_scan_pos: Tensor,
    reasoning_start_token_ids: Tensor,
    natural_reasoning_end_token_ids: Tensor,
    reasoning_end_token_ids: Tensor,
) -> None:
    """Forces the end-of-reasoning tokens, in place, on requests that are over their budget.

    Our kernel scans the whole history in parallel, so it does not need the `cached_*` positions.
    """
    launch_on_logits(
        "thinking_budget",
        logits,
        logits.shape[0],
        idx_mapping=expanded_idx_mapping,
        input_ids=input_ids,
        draft_depth=expanded_local_pos,
        budgets=thinking_token_budget,
        history=all_token_ids,
        history_lens=total_len,
        opener=reasoning_start_token_ids,
        closer=natural_reasoning_end_token_ids,
        forced=reasoning_end_token_ids,
        history_stride=all_token_ids.stride(0),
        opener_length=len(reasoning_start_token_ids),
        closer_length=len(natural_reasoning_end_token_ids),
        forced_length=len(reasoning_end_token_ids),
    )
