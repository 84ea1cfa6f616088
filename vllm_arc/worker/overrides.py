"""Which of vLLM's Triton kernels, or of the functions that launch them, each of ours replaces."""

from collections.abc import Callable
from typing import Any

from vllm_arc.worker import batch_kernels as batch
from vllm_arc.worker import logprobs, speculation
from vllm_arc.worker import sampler_kernels as sampler


class WithGrid:
    """Stands in for a kernel that is launched as `kernel[grid](...)` and needs the grid."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.function(*args, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return lambda *args, **kwargs: self.function(grid, *args, **kwargs)


def by_name() -> dict[str, Callable[..., Any]]:
    head = "spec_decode.target_dependent_ar.speculator"
    runner: dict[str, Callable[..., Any]] = {
        "buffer_utils._apply_write_kernel": WithGrid(batch.apply_writes),
        "block_table._gather_block_tables_kernel": WithGrid(batch.gather_block_tables),
        "block_table._compute_slot_mappings_kernel": WithGrid(batch.slot_mappings),
        "input_batch.prepare_prefill_inputs": batch.prefill_inputs,
        "input_batch.prepare_pos_seq_lens": batch.positions,
        "input_batch.combine_sampled_and_draft_tokens": batch.decode_inputs,
        "input_batch.get_num_sampled_and_rejected": batch.count_sampled,
        "input_batch.post_update": batch.post_update,
        "input_batch.post_update_num_computed_tokens": batch.advance,
        "sample.gumbel.gumbel_sample": sampler.sample,
        "sample.gumbel.apply_temperature": sampler.temperature,
        "sample.min_p.apply_min_p": sampler.min_p,
        "sample.penalties.bincount": sampler.count_tokens,
        "sample.penalties.apply_penalties": sampler.penalties,
        "sample.logit_bias.apply_logit_bias": sampler.token_lists,
        "sample.bad_words.apply_bad_words": sampler.bad_words,
        "sample.thinking_budget.apply_thinking_budget": sampler.thinking_budget,
        "structured_outputs._apply_grammar_bitmask_kernel": sampler.grammar_mask,
        "sample.logprob.compute_token_logprobs": logprobs.token_logprobs,
        "sample.logprob._ranks_kernel": logprobs.ranks,
        "sample.logprob._fill_logprob_token_ids_kernel": logprobs.requested_token_ids,
        "sample.prompt_logprob.get_prompt_logprobs_token_ids": logprobs.next_prompt_tokens,
        "metrics.logits.get_num_nans": sampler.count_nans,
        "mm.rope._prepare_rope_positions_kernel": WithGrid(batch.axis_positions),
        "input_batch.expand_idx_mapping": speculation.expand_rows,
        "sample.greedy_argmax.greedy_argmax": speculation.greedy_argmax,
        "spec_decode.rejection_sampler.gather_draft_sampled": speculation.gather_drafts,
        "spec_decode.rejection_sampler._flatten_sampled_kernel": speculation.flatten_sampled,
        "spec_decode.rejection_sampler_utils.rejection_sample": speculation.verify,
        f"{head}.prepare_prefill_inputs": speculation.shift_inputs,
        f"{head}._prepare_decode_inputs_kernel": speculation.feed_first_draft,
        f"{head}.update_draft_inputs": speculation.feed_next_draft,
    }
    return {
        **{f"vllm.v1.worker.gpu.{name}": ours for name, ours in runner.items()},
        "vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p": sampler.top_k_top_p,
    }
