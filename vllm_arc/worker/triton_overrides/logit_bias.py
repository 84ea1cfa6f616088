"""Allowed tokens, logit biases and minimum lengths."""

from torch import Tensor

from vllm_arc.ops.sampling import edit_rows


def apply_logit_bias(
    logits: Tensor,  # [num_logits, vocab_size]
    expanded_idx_mapping: Tensor,  # [num_logits]
    pos: Tensor,  # [num_logits]
    num_allowed_token_ids: Tensor,  # [max_num_reqs]
    allowed_token_ids: Tensor,  # [max_num_reqs, max_allowed]
    num_logit_bias: Tensor,  # [max_num_reqs]
    logit_bias_token_ids: Tensor,  # [max_num_reqs, max_biased]
    logit_bias: Tensor,  # [max_num_reqs, max_biased]
    min_lens: Tensor,  # [max_num_reqs]
    num_stop_token_ids: Tensor,  # [max_num_reqs]
    restore_when_all_masked: Tensor,  # [max_num_reqs]
    stop_token_ids: Tensor,  # [max_num_reqs, max_stops]
    check_all_masked_rows: bool = False,
) -> None:
    """Keeps the allowed tokens, adds the biases and masks early stop tokens, in place."""
    edit_rows(
        "token_lists",
        logits,
        idx_mapping=expanded_idx_mapping,
        positions=pos,
        allowed=allowed_token_ids,
        allowed_counts=num_allowed_token_ids,
        biased=logit_bias_token_ids,
        biases=logit_bias,
        biased_counts=num_logit_bias,
        stops=stop_token_ids,
        stop_counts=num_stop_token_ids,
        min_lens=min_lens,
        must_stay_open=restore_when_all_masked if check_all_masked_rows else None,
        allowed_stride=allowed_token_ids.stride(0),
        biased_stride=logit_bias_token_ids.stride(0),
        stops_stride=stop_token_ids.stride(0),
    )
