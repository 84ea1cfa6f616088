"""Masks the tokens that would complete a forbidden token sequence."""

from torch import Tensor

from vllm_arc.ops.sampling import launch_on_logits


def apply_bad_words(
    logits: Tensor,  # [num_logits, vocab_size]
    expanded_idx_mapping: Tensor,  # [num_logits]
    bad_word_token_ids: Tensor,  # [max_num_reqs, max_tokens]
    bad_word_offsets: Tensor,  # [max_num_reqs, max_words + 1]
    num_bad_words: Tensor,  # [max_num_reqs]
    all_token_ids: Tensor,  # [max_num_reqs, max_model_len]
    prompt_len: Tensor,  # [max_num_reqs]
    total_len: Tensor,  # [max_num_reqs]
    input_ids: Tensor,  # [num_logits]
    expanded_local_pos: Tensor,  # [num_logits]
    max_num_bad_words: int,
) -> None:
    """Masks, in place, the last token of each bad word whose other tokens end the output."""
    launch_on_logits(
        "bad_words",
        logits,
        logits.shape[0],
        idx_mapping=expanded_idx_mapping,
        input_ids=input_ids,
        draft_depth=expanded_local_pos,
        words=bad_word_token_ids,
        word_starts=bad_word_offsets,
        word_counts=num_bad_words,
        history=all_token_ids,
        history_lens=total_len,
        prompt_lens=prompt_len,
        words_stride=bad_word_token_ids.stride(0),
        starts_stride=bad_word_offsets.stride(0),
        history_stride=all_token_ids.stride(0),
    )
