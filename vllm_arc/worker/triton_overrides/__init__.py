"""Replacements for the Triton kernels that vLLM's model runner launches, and their table.

Each module here is named after the vLLM module that it serves. Each function has the name and the
parameter names of the kernel, or of the launching function, that it replaces. Where a kernel's
parameter is called `*_ptr`, a tensor arrives. `**_` takes Triton's block sizes and launch options.

In the shapes, `num_reqs` counts the rows of the batch and `max_num_reqs` the request slots, which
`idx_mapping` maps the rows to. A request has one row of logits and one more for each draft token;
`expanded_idx_mapping` gives the slot of each of those `num_logits` rows.
"""

from collections.abc import Callable
from typing import Any

from vllm_arc.worker.triton_overrides import (
    bad_words,
    block_table,
    buffer_utils,
    dflash,
    draft_model,
    greedy_argmax,
    gumbel,
    input_batch,
    logit_bias,
    logprob,
    metrics_logits,
    min_p,
    mm_rope,
    penalties,
    prompt_logprob,
    rejection_sampler,
    rejection_sampler_utils,
    speculator,
    structured_outputs,
    thinking_budget,
    topk_topp_sampler,
)


class WithGrid:
    """Stands in for a kernel that is launched as `kernel[grid](...)` and needs the grid."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.__name__ = function.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.function(*args, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return lambda *args, **kwargs: self.function(grid, *args, **kwargs)


# By the vLLM module that defines the originals.
OVERRIDES: dict[str, list[Callable[..., Any]]] = {
    "vllm.model_executor.layers.logits_processor": [dflash._topk],
    "vllm.v1.sample.ops.topk_topp_sampler": [topk_topp_sampler.apply_top_k_top_p],
    "vllm.v1.worker.gpu.block_table": [
        WithGrid(block_table._gather_block_tables_kernel),
        WithGrid(block_table._compute_slot_mappings_kernel),
    ],
    "vllm.v1.worker.gpu.buffer_utils": [WithGrid(buffer_utils._apply_write_kernel)],
    "vllm.v1.worker.gpu.input_batch": [
        input_batch.prepare_prefill_inputs,
        input_batch.prepare_pos_seq_lens,
        input_batch.combine_sampled_and_draft_tokens,
        input_batch.get_num_sampled_and_rejected,
        input_batch.post_update,
        input_batch.post_update_num_computed_tokens,
        input_batch.expand_idx_mapping,
    ],
    "vllm.v1.worker.gpu.metrics.logits": [metrics_logits.get_num_nans],
    "vllm.v1.worker.gpu.mm.rope": [WithGrid(mm_rope._prepare_rope_positions_kernel)],
    "vllm.v1.worker.gpu.sample.bad_words": [bad_words.apply_bad_words],
    "vllm.v1.worker.gpu.sample.greedy_argmax": [greedy_argmax.greedy_argmax],
    "vllm.v1.worker.gpu.sample.gumbel": [gumbel.gumbel_sample, gumbel.apply_temperature],
    "vllm.v1.worker.gpu.sample.logit_bias": [logit_bias.apply_logit_bias],
    "vllm.v1.worker.gpu.sample.logprob": [
        logprob.compute_topk_scores,
        logprob.compute_token_logprobs,
        logprob._ranks_kernel,
        logprob._fill_logprob_token_ids_kernel,
    ],
    "vllm.v1.worker.gpu.sample.min_p": [min_p.apply_min_p],
    "vllm.v1.worker.gpu.sample.penalties": [penalties.bincount, penalties.apply_penalties],
    "vllm.v1.worker.gpu.sample.prompt_logprob": [prompt_logprob.get_prompt_logprobs_token_ids],
    "vllm.v1.worker.gpu.sample.thinking_budget": [thinking_budget.apply_thinking_budget],
    "vllm.v1.worker.gpu.spec_decode.dflash.speculator": [dflash.prepare_dflash_inputs],
    "vllm.v1.worker.gpu.spec_decode.dflash2.speculator": [
        WithGrid(dflash._selector_walk_kernel),
    ],
    "vllm.v1.worker.gpu.spec_decode.rejection_sampler": [
        rejection_sampler.gather_draft_sampled,
        rejection_sampler._flatten_sampled_kernel,
    ],
    "vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils": [
        rejection_sampler_utils.rejection_sample
    ],
    "vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator": [draft_model.prepare_prefill_inputs],
    "vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator": [
        speculator.prepare_prefill_inputs,
        speculator._prepare_decode_inputs_kernel,
        speculator.update_draft_inputs,
    ],
    "vllm.v1.worker.gpu.structured_outputs": [structured_outputs._apply_grammar_bitmask_kernel],
}


def by_name() -> dict[str, Callable[..., Any]]:
    """Returns the overrides by the originals' dotted names, for vLLM's `register_kernels`."""
    return {
        f"{module}.{function.__name__}": function
        for module, functions in OVERRIDES.items()
        for function in functions
    }
