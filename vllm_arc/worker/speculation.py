"""Speculative decoding on our kernels (csrc/runner/speculation.hpp).

Each function takes the arguments of the vLLM function or kernel that overrides.py pairs it with.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

from vllm_arc.ops import sampling
from vllm_arc.worker.batch_kernels import launch_groups, launch_per_request


def expand_rows(
    idx_mapping: Tensor, total_num_logits: int, cu_num_logits: Tensor, max_expand_len: int
) -> tuple[Tensor, Tensor]:
    owners, depths = (
        idx_mapping.new_empty(total_num_logits),
        cu_num_logits.new_empty(total_num_logits),
    )
    launch_per_request(
        "expand_rows", idx_mapping, owners=owners, depths=depths, cu_logits=cu_num_logits
    )
    return owners, depths


def gather_drafts(
    input_ids: Tensor,
    positions: Tensor,
    logits_indices: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    prefill_len: Tensor,
) -> tuple[Tensor, Tensor]:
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


def verify(
    target_logits: Tensor,
    draft_logits_cache: None,
    draft_sampled: Tensor,
    cu_num_logits: Tensor,
    pos: Tensor,
    idx_mapping: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    temperature: Tensor,
    seed: Tensor,
    num_speculative_steps: int,
    synthetic_conditional_rates: None = None,
    **_: object,
) -> tuple[Tensor, Tensor]:
    """Draws at each position what a step without drafts would, so a seed gives the same tokens."""
    draws = sampling.sample(
        target_logits, expanded_idx_mapping, temperature, seed, pos, divide=False
    )
    tokens = draws.new_empty((idx_mapping.shape[0], num_speculative_steps + 1))
    counts = cu_num_logits.new_empty(idx_mapping.shape[0])
    launch_per_request(
        "accept_drafts",
        idx_mapping.shape[0],
        tokens=tokens,
        counts=counts,
        draws=draws,
        inputs=draft_sampled,
        cu_logits=cu_num_logits,
        most=tokens.shape[1],
    )
    return tokens, counts


def logits_rows(cu_logits: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Each request's `most` rows of logits, of which the last repeats; and the depths."""
    depths = torch.arange(most, device=cu_logits.device)
    return torch.minimum(cu_logits[:-1, None] + depths, cu_logits[1:, None] - 1), depths


def flatten_sampled(
    flat: Tensor, sampled: Tensor, _stride: int, counts: Tensor, cu_logits: Tensor, **_: object
) -> None:
    """For log-probabilities. `flat` starts as zeros."""
    rows, depths = logits_rows(cu_logits, sampled.shape[1])
    flat.index_add_(0, rows.flatten(), (sampled * (depths < counts[:, None])).flatten())


def nans_of_requests(nans: Tensor, cu_logits: Tensor, most: int) -> Tensor:
    """vLLM counts them for each row of logits, and then takes those rows for requests."""
    return nans[logits_rows(cu_logits, most)[0]].amax(1)


def greedy_argmax(logits: Tensor) -> Tensor:
    nobody = logits.new_full(logits.shape[:1], -1, dtype=torch.int64)
    return sampling.sample(logits, nobody, None, None, None)


def shift_inputs(
    last_token_indices: Tensor,
    current_draft_step: Tensor,
    input_buffers: Any,
    input_batch: Any,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    max_num_reqs: int,
) -> Tensor:
    launch_groups(
        "shift_inputs",
        input_batch.num_reqs,
        shifted=input_buffers.input_ids,
        shifted_positions=input_buffers.positions,
        last_indices=last_token_indices,
        draft_step=current_draft_step,
        idx_mapping=input_batch.idx_mapping,
        cu_q_lens=input_batch.query_start_loc,
        input_ids=input_batch.input_ids,
        positions=input_batch.positions,
        sampled=num_sampled,
        rejected=num_rejected,
        last_sampled=last_sampled,
        upcoming=next_prefill_tokens,
    )
    return last_token_indices


def feed_first_draft(
    newest: Tensor,
    newest_stride: int,
    known_lens: Tensor,
    rejected: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    _sampling_positions: Tensor,
    cu_q_lens: Tensor,
    seq_lens: Tensor,
    longest: int,
    _capacity: int,
    **_: object,
) -> None:
    launch_per_request(
        "feed_draft",
        newest.shape[0],
        input_ids=input_ids,
        positions=positions,
        seq_lens=seq_lens,
        cu_q_lens=cu_q_lens,
        newest=newest,
        known_lens=known_lens,
        rejected=rejected,
        drafts_stride=0,
        newest_stride=newest_stride,
        longest=longest,
    )


def feed_next_draft(
    draft_tokens: Tensor,
    current_draft_step: Tensor,
    hidden_states: Tensor,
    output_draft_tokens: Tensor,
    next_input_hidden_states: Tensor,
    input_buffers: Any,
    sample_src_positions: Tensor,
    num_reqs: int,
    max_model_len: Tensor,
    num_speculative_steps: int,
    advance_draft_positions: bool = True,
) -> None:
    next_input_hidden_states[:num_reqs] = hidden_states[:num_reqs]
    launch_per_request(
        "feed_draft",
        num_reqs,
        input_ids=input_buffers.input_ids,
        positions=input_buffers.positions,
        seq_lens=input_buffers.seq_lens,
        cu_q_lens=input_buffers.query_start_loc,
        drafts=output_draft_tokens,
        draft_step=current_draft_step,
        newest=draft_tokens,
        known_lens=input_buffers.seq_lens,
        limit=max_model_len,
        drafts_stride=output_draft_tokens.stride(0),
        newest_stride=1,
        longest=0,
    )


class NgramSpeculator(NgramGPUSpeculator):
    def __init__(self, vllm_config: VllmConfig, device: torch.device, req_states: Any) -> None:
        """vLLM's insists on Triton."""
        self._settings, self._requests = vllm_config.speculative_config, req_states

    def propose(
        self, input_batch: Any, *args: Any, dummy_run: bool = False, **kwargs: Any
    ) -> Tensor:
        requests, rows, settings = self._requests, input_batch.num_reqs, self._settings
        drafts = input_batch.idx_mapping.new_empty((rows, settings.num_speculative_tokens))
        if dummy_run:
            return drafts.zero_()
        history = requests.all_token_ids.gpu
        launch_groups(
            "look_up_ngrams",
            rows,
            drafts=drafts,
            idx_mapping=input_batch.idx_mapping,
            history=history,
            history_lens=requests.total_len.gpu,
            last_sampled=requests.last_sampled_tokens,
            history_stride=history.stride(0),
            shortest=settings.prompt_lookup_min,
            longest=settings.prompt_lookup_max,
            count=drafts.shape[1],
        )
        return drafts
