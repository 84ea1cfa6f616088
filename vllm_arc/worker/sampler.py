"""vLLM's sampler, with all the stages of a usual step fused into two launches."""

from typing import Any

import numpy as np
import torch
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

from vllm_arc.ops import sampling
from vllm_arc.worker.triton_overrides.logprob import compute_topk_scores

# What a request needs of the sampler, as bits. They are plain integers because a step tests them
# all, and an enum.Flag takes a microsecond for each test.
_NOISE, _PENALTIES, _TOP_K, _TOP_P, _TOP_P_ALONE, _MIN_P, _LOGPROBS = (1 << bit for bit in range(7))
_EDITS = 1 << 7  # of single logits, such as a bias, which only vLLM's stages make
_TRUNCATION = _TOP_K | _TOP_P | _MIN_P


class ArcSampler(Sampler):
    """Fuses penalties, temperature, min-p, top-k, top-p, the draw and the step's counts.

    A step that needs the processed logits themselves has them made in one pass before the draw. One
    that needs any other stage goes through vLLM's stages one by one. All three ways give the same
    tokens.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._needs = np.zeros_like(self.needs_logits_processing, dtype=np.uint8)
        # Set for a step in which something reads the result of apply_sampling_params().
        self.is_watched = False

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        super().add_request(req_idx, sampling_params)
        states, budgets = self.sampling_states, self.thinking_budget_state
        logit_bias, penalties, bad_words, *custom = self.logits_processors
        top_k, top_p = states.top_k.np[req_idx] < states.vocab_size, states.top_p.np[req_idx] < 1
        needs = {
            _NOISE: states.temperature.np[req_idx] != 0,
            _PENALTIES: penalties.use_penalty[req_idx],
            _TOP_K: top_k,
            _TOP_P: top_p,
            _TOP_P_ALONE: top_p and not top_k,
            _MIN_P: states.min_p.np[req_idx] != 0,
            _LOGPROBS: self.get_logprobs_dims(np.array([req_idx])) is not None,
            _EDITS: custom
            or logit_bias.use_logit_bias[req_idx]
            or bad_words.num_bad_words.np[req_idx]
            or (budgets.enabled and budgets.use_thinking_budget[req_idx]),
        }
        self._needs[req_idx] = sum(bit for bit, is_needed in needs.items() if is_needed)

    def fuses(self, input_batch: InputBatch) -> bool:
        """Returns whether draw() has every stage that the step needs."""
        needs = self._needs_of(input_batch.idx_mapping_np)
        reports_processed = needs & _LOGPROBS and self.logprobs_mode in PROCESSED_LOGPROBS_MODES
        return not (needs & _EDITS or reports_processed or self.is_watched)

    def draw(
        self,
        logits: torch.Tensor,  # [num_logits, vocab_size]
        input_batch: InputBatch,
        input_ids: torch.Tensor | None = None,  # [num_logits], if some of them are drafts
        **extras: torch.Tensor,
    ) -> torch.Tensor:
        """Returns a token for each row of logits. `extras` are those of sampling.draw()."""
        needs = self._needs_of(input_batch.idx_mapping_np)
        depths = None if input_ids is None else input_batch.expanded_local_pos
        return sampling.draw(
            logits,
            input_batch.expanded_idx_mapping,
            self._noise(input_batch) if needs & _NOISE else sampling.Noise(),
            self._penalties(input_ids, depths) if needs & _PENALTIES else None,
            self._truncation(needs) if needs & _TRUNCATION else None,
            divide=True,
            **extras,
        )

    def __call__(self, logits: torch.Tensor, input_batch: InputBatch) -> SamplerOutput:
        slots = input_batch.idx_mapping_np
        if not self.fuses(input_batch) or logits.shape[0] != len(slots):
            return super().__call__(logits, input_batch)

        nans, sampled, rejected = (input_batch.seq_lens.new_empty(len(slots)) for _ in range(3))
        tokens = self.draw(
            logits,
            input_batch,
            nans=nans,
            sampled=sampled,
            rejected=rejected,
            seq_lens=input_batch.seq_lens,
            prefill_lens=self.req_states.prefill_len.gpu,
        )
        return SamplerOutput(
            sampled_token_ids=tokens.view(-1, 1),
            logprobs_tensors=self._logprobs(logits, tokens, input_batch)
            if self._needs_of(slots) & _LOGPROBS
            else None,
            num_nans=nans if self.compute_nans else None,
            num_sampled=sampled,
            num_rejected=rejected,
        )

    def apply_sampling_params(
        self,
        logits: torch.Tensor,  # [num_logits, vocab_size]
        expanded_idx_mapping: torch.Tensor,  # [num_logits]
        idx_mapping: torch.Tensor,  # [num_reqs]
        idx_mapping_np: np.ndarray,  # [num_reqs]
        pos: torch.Tensor,  # [num_logits]
        input_ids: torch.Tensor,  # [num_logits]
        expanded_local_pos: torch.Tensor,  # [num_logits]
        seq_lens_upper_bound_np: np.ndarray,  # [num_reqs]
        skip_top_k_top_p: bool = False,
    ) -> torch.Tensor:
        needs = self._needs_of(idx_mapping_np)
        if needs & _EDITS or not self.needs_logits_processing[idx_mapping_np].any():
            return super().apply_sampling_params(
                *(logits, expanded_idx_mapping, idx_mapping, idx_mapping_np, pos, input_ids),
                *(expanded_local_pos, seq_lens_upper_bound_np, skip_top_k_top_p),
            )
        if skip_top_k_top_p:
            needs &= ~(_TOP_K | _TOP_P)
        return sampling.process_logits(
            logits,
            expanded_idx_mapping,
            self.sampling_states.temperature.gpu,
            self._penalties(input_ids, expanded_local_pos) if needs & _PENALTIES else None,
            self._truncation(needs) if needs & _TRUNCATION else None,
        )

    def _needs_of(self, slots: np.ndarray) -> int:
        return int(np.bitwise_or.reduce(self._needs[slots]))

    def _noise(self, input_batch: InputBatch) -> sampling.Noise:
        states = self.sampling_states
        return sampling.Noise(
            states.temperature.gpu,
            states.seeds.gpu,
            input_batch.positions,
            input_batch.logits_indices.long(),
        )

    def _penalties(
        self, input_ids: torch.Tensor | None = None, draft_depth: torch.Tensor | None = None
    ) -> sampling.Penalties:
        state = self.penalties_state
        return sampling.Penalties(
            state.repetition_penalty.gpu,
            state.frequency_penalty.gpu,
            state.presence_penalty.gpu,
            state.prompt_bin_mask,
            state.output_bin_counts,
            input_ids,
            draft_depth,
        )

    def _truncation(self, needs: int) -> sampling.Truncation:
        states = self.sampling_states
        return sampling.Truncation(
            states.top_k.gpu if needs & _TOP_K else None,
            states.top_p.gpu if needs & _TOP_P else None,
            states.min_p.gpu if needs & _MIN_P else None,
            has_top_p_alone=bool(needs & _TOP_P_ALONE),
        )

    def _logprobs(self, logits: torch.Tensor, tokens: torch.Tensor, input_batch: InputBatch) -> Any:
        count, listed = self.get_logprobs_dims(input_batch.idx_mapping_np) or (0, 0)
        return compute_topk_scores(
            logits,
            count,
            tokens,
            logprob_token_ids_state=self.logprob_token_ids_state,
            expanded_idx_mapping=input_batch.idx_mapping,
            max_per_req_token_ids=listed,
            logits_mode=self.logprobs_mode == "raw_logits",
        )
