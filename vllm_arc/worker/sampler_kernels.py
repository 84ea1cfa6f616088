"""vLLM's sampler on our kernels (csrc/runner/).

Each function takes the arguments of the vLLM function or kernel that overrides.py pairs it with.
"""

from torch import Tensor

from vllm_arc.ops import sampling
from vllm_arc.ops.sampling import edit_rows, launch_on_logits, logits_suffix
from vllm_arc.worker.batch_kernels import launch_groups


def sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    **options: object,
) -> Tensor:
    if is_drafting or any(value is not None and value is not False for value in options.values()):
        raise NotImplementedError("vllm-arc does not serve draft or float64 sampling.")
    return sampling.sample(logits, expanded_idx_mapping, temperature, seed, pos, apply_temperature)


def count_nans(logits: Tensor) -> Tensor:
    return sampling.count_nans(logits)


def temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    edit_rows("temperature", logits, idx_mapping=expanded_idx_mapping, temperatures=temperature)


def min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    edit_rows("min_p", logits, idx_mapping=expanded_idx_mapping, shares=min_p)


def top_k_top_p(
    logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool = True
) -> Tensor:
    if k is not None or p is not None:
        logits = logits.float()
        sampling.top_k_top_p(logits, k, p)
    return logits


def count_tokens(
    expanded_idx_mapping: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    prefill_len: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
    max_prefill_len: int,
) -> None:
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


def penalties(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    token_ids: Tensor,
    expanded_local_pos: Tensor,
    repetition_penalty: Tensor,
    frequency_penalty: Tensor,
    presence_penalty: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
) -> None:
    launch_on_logits(
        "penalties",
        logits,
        logits.shape[0],
        idx_mapping=expanded_idx_mapping,
        input_ids=token_ids,
        draft_depth=expanded_local_pos,
        repetition=repetition_penalty,
        frequency=frequency_penalty,
        presence=presence_penalty,
        prompt_bits=prompt_bin_mask,
        output_counts=output_bin_counts,
        vocabulary=min(logits.shape[1], output_bin_counts.shape[1]),
        bits_stride=prompt_bin_mask.stride(0),
        counts_stride=output_bin_counts.stride(0),
    )


def token_lists(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    pos: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool = False,
) -> None:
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


def bad_words(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    bad_word_token_ids: Tensor,
    bad_word_offsets: Tensor,
    num_bad_words: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
    max_num_bad_words: int,
) -> None:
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


def thinking_budget(
    logits: Tensor,
    req_ids: Tensor,
    expanded_idx_mapping: Tensor,
    thinking_token_budget: Tensor,
    all_token_ids: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
    cached_last_start: Tensor,
    cached_last_end: Tensor,
    cached_scan_pos: Tensor,
    reasoning_start_token_ids: Tensor,
    natural_reasoning_end_token_ids: Tensor,
    reasoning_end_token_ids: Tensor,
) -> None:
    """The kernel scans the whole history in parallel, so the cached positions are not needed."""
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


def grammar_mask(
    logits: Tensor,
    _logits_stride: int,
    targets: Tensor,
    cu_logits: Tensor,
    masks: Tensor,
    masks_stride: int,
    vocabulary: int,
    MASK_STRIDE: int,
    **_: object,
) -> None:
    launch_on_logits(
        f"grammar_mask_{logits_suffix(logits)}",
        logits,
        masks.shape[0],
        masks=masks,
        targets=targets,
        cu_logits=cu_logits,
        masks_stride=masks_stride,
        masks_per_request=MASK_STRIDE,
        vocabulary=min(vocabulary, 32 * masks_stride),
    )
