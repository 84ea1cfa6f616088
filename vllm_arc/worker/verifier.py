"""vLLM's verification of drafts, with the fused stages of our sampler."""

from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler, get_max_chunk_logits

from vllm_arc.worker.logits_rows import nans_of_requests
from vllm_arc.worker.triton_overrides.input_batch import get_num_sampled_and_rejected
from vllm_arc.worker.triton_overrides.rejection_sampler import gather_draft_sampled
from vllm_arc.worker.triton_overrides.rejection_sampler_utils import accept_drafts


class ArcVerifier(RejectionSampler):
    """Draws a token for each row of logits, and keeps the drafts that equal those.

    A step that needs a stage which the sampler does not fuse, or whose float32 logits vLLM would
    make in several chunks, takes vLLM's path. Both give the same tokens.
    """

    def __call__(
        self, logits: Tensor, batch: InputBatch, draft_logits: Any = None
    ) -> SamplerOutput:
        sampler, most = self.sampler, 1 + self.num_speculative_steps
        if not sampler.fuses(batch) or len(logits) > get_max_chunk_logits(logits.shape[1]):
            output = super().__call__(logits, batch, draft_logits)
            output.num_nans = nans_of_requests(output.num_nans, batch.cu_num_logits, most)
            return output

        prefill_lens, owners = sampler.req_states.prefill_len.gpu, batch.expanded_idx_mapping
        rows = batch.logits_indices, owners, batch.expanded_local_pos
        inputs, _ = gather_draft_sampled(batch.input_ids, batch.positions, *rows, prefill_lens)
        row_nans, nans = inputs.new_empty(len(logits)), inputs.new_empty(batch.num_reqs)
        draws = sampler.draw(logits, batch, inputs, nans=row_nans)
        tokens, counts = accept_drafts(
            draws, inputs, batch.cu_num_logits, most, row_nans=row_nans, nans=nans
        )
        logprobs = self._get_logprobs_tensors(
            *(tokens, counts, logits, batch.cu_num_logits, batch.cu_num_logits_np, owners),
            sampler.get_logprobs_dims(batch.idx_mapping_np),
        )
        sampled, rejected = get_num_sampled_and_rejected(
            counts, batch.seq_lens, batch.cu_num_logits, batch.idx_mapping, prefill_lens
        )
        return SamplerOutput(
            sampled_token_ids=tokens,
            logprobs_tensors=logprobs,
            num_nans=nans,
            num_sampled=sampled,
            num_rejected=rejected,
        )
