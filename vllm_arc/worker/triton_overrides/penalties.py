"""Repetition, frequency and presence penalties, and the token counts that they read."""

from torch import Tensor

from vllm_arc.ops import sampling
from vllm_arc.ops.row_launch import launch_groups


def bincount(
    expanded_idx_mapping: Tensor,  # [num_new_reqs]
    all_token_ids: Tensor,  # [max_num_reqs, max_model_len]
    prompt_len: Tensor,  # [max_num_reqs]
    prefill_len: Tensor,  # [max_num_reqs]
    prompt_bin_mask: Tensor,  # [max_num_reqs, ceil(vocab_size / 32)]
    output_bin_counts: Tensor,  # [max_num_reqs, vocab_size]
    max_prefill_len: int,
) -> None:
    """Records, for new requests, which tokens the prompt has and how often the output has each."""
    launch_groups(
        "count_tokens",
        expanded_idx_mapping.shape[0],
        prompt_bits=prompt_bin_mask,
        output_counts=output_bin_counts,
        requests=expanded_idx_mapping,
        history=all_token_ids,
        prompt_lens=prompt_len,
        prefill_lens=prefill_len,
        history_stride=all_token_ids.stride(0),
        vocabulary=output_bin_counts.shape[1],
    )


def apply_penalties(
    logits: Tensor,  # [num_logits, vocab_size]
    expanded_idx_mapping: Tensor,  # [num_logits]
    token_ids: Tensor,  # [num_logits]
    expanded_local_pos: Tensor,  # [num_logits]
    repetition_penalty: Tensor,  # [max_num_reqs]
    frequency_penalty: Tensor,  # [max_num_reqs]
    presence_penalty: Tensor,  # [max_num_reqs]
    prompt_bin_mask: Tensor,  # [max_num_reqs, ceil(vocab_size / 32)]
    output_bin_counts: Tensor,  # [max_num_reqs, vocab_size]
) -> None:
    """Applies the three penalties in place. The drafts before a row count as output."""
    penalties = sampling.Penalties(
        repetition_penalty,
        frequency_penalty,
        presence_penalty,
        prompt_bin_mask.contiguous(),
        output_bin_counts.contiguous(),
        token_ids,
        expanded_local_pos,
    )
    sampling.process_logits(logits, expanded_idx_mapping, penalties=penalties, out=logits)
