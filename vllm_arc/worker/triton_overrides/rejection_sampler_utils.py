"""Verifies draft tokens against the target model (csrc/runner/speculation.hpp)."""

from torch import Tensor

from vllm_arc.ops import sampling
from vllm_arc.ops.row_launch import launch_per_request


def rejection_sample(
    target_logits: Tensor,  # [num_logits, vocab_size]
    draft_logits_cache: None,
    draft_sampled: Tensor,  # [num_logits]
    cu_num_logits: Tensor,  # [num_reqs + 1]
    pos: Tensor,  # [num_logits]
    idx_mapping: Tensor,  # [num_reqs]
    expanded_idx_mapping: Tensor,  # [num_logits]
    expanded_local_pos: Tensor,  # [num_logits]
    temperature: Tensor,  # [max_num_reqs]
    seed: Tensor,  # [max_num_reqs]
    num_speculative_steps: int,
    synthetic_conditional_rates: None = None,
    **_: object,
) -> tuple[Tensor, Tensor]:
    """Returns the accepted tokens [num_reqs, num_speculative_steps + 1] and their counts.

    Each position draws what a step without drafts would, so a seed gives the same tokens. The
    settings of vLLM's other verification methods are refused at start-up, and ignored here.
    """
    draws = sampling.sample(
        target_logits, expanded_idx_mapping, temperature, seed, pos, divide=False
    )
    return accept_drafts(draws, draft_sampled, cu_num_logits, num_speculative_steps + 1)


def accept_drafts(
    draws: Tensor,  # [num_logits]
    inputs: Tensor,  # [num_logits]
    cu_logits: Tensor,  # [num_reqs + 1]
    most: int,
    **nans: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the accepted tokens [num_reqs, most] and their counts. See AcceptDrafts."""
    requests = cu_logits.shape[0] - 1
    tokens, counts = draws.new_empty((requests, most)), cu_logits.new_empty(requests)
    launch_per_request(
        "accept_drafts",
        requests,
        tokens=tokens,
        counts=counts,
        draws=draws,
        inputs=inputs,
        cu_logits=cu_logits,
        most=most,
        **nans,
    )
    return tokens, counts
