"""A short path for a decode step that has the same requests as the step before it.

vLLM's runner builds each step's batch anew: its index tensors, its page tables and the attention
metadata of each KV cache group. That takes the host longer than a small model takes the card. When
the batch repeats, all of it is still on the device, and a full graph reads nothing else. So one
kernel advances the tokens, positions and slots, and the graph is replayed.
"""

from typing import Any

import numpy as np
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.attention.cross_attention import create_cross_attention_backend
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.model_runner import ExecuteModelState
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.encoder_decoder import EncoderDecoderModelState

from vllm_arc.attention.backend import ArcAttentionBackend, ArcMetadataBuilder
from vllm_arc.attention.recurrent_backend import HybridModelState, StateBatchBuilder
from vllm_arc.device import current_device
from vllm_arc.ops.launch_geometry import ceil_div

# These only make views of the runner's buffers. Any other, even a subclass, may have buffers of its
# own to fill at each step.
_STATELESS_BUILDERS = ArcMetadataBuilder, StateBatchBuilder
# Cross-attention's has the encoder's lengths, which stay the same while the requests do.
_CROSS_BUILDER = create_cross_attention_backend(ArcAttentionBackend).get_builder_cls()
_MODEL_STATES = DefaultModelState, HybridModelState, EncoderDecoderModelState


def _drafts_in_full(runner: Any, step: SchedulerOutput) -> bool:
    """Returns whether the step ends with as many drafts as a drafter's graph makes."""
    drafts = runner.num_speculative_steps
    return not drafts or (step.num_spec_tokens_to_schedule == drafts and not step.skip_drafts)


class SteadyDecode:
    """A batch in which each request decodes or verifies drafts in a full graph, ready to run again.

    It stands for `GPUModelRunner.execute_model`, and for the logits in `GPUModelRunner.sample`.
    """

    @staticmethod
    def suits(runner: Any) -> bool:
        """Returns whether the engine has no feature with work of its own in a step."""
        groups = [group for some in runner.attn_groups for group in some]
        builders = [builder for group in groups for builder in group.metadata_builders]
        return (
            type(runner.model_state) in _MODEL_STATES
            and bool(builders)
            and all(type(builder) in (*_STATELESS_BUILDERS, _CROSS_BUILDER) for builder in builders)
            and runner.lora_config is None
            and runner.masked_token_ids is None
            and not (runner.use_pp or runner.use_dcp or runner.dp_size > 1)
            and not runner.parallel_config.enable_eplb
            and runner.vllm_config.ec_transfer_config is None
            and runner.aux_output_connector is None
            and runner.pcp_manager is None
            and runner.batch_sharder is None
            and runner.ubatch_runner is None
            and runner.fast_prefill is None
        )

    @classmethod
    def after(cls, runner: Any, step: SchedulerOutput) -> "SteadyDecode | None":
        """Returns the batch that vLLM's runner has just run for `step`, if it can be repeated."""
        requests, width = len(step.num_scheduled_tokens), runner.decode_query_len
        if set(step.num_scheduled_tokens.values()) != {width} or not _drafts_in_full(runner, step):
            return None
        bucket = runner.cudagraph_manager.dispatch(requests, requests * width, width)
        state = runner.execute_model_state
        if bucket.cg_mode != CUDAGraphMode.FULL or state.input_batch.has_prefill:
            return None
        return cls(runner, state, bucket)

    def __init__(
        self, runner: Any, state: ExecuteModelState, bucket: BatchExecutionDescriptor
    ) -> None:
        self._runner, self._bucket, self._batch = runner, bucket, state.input_batch
        self._state = state._replace(finished_req_ids=set())
        self._scheduled = dict.fromkeys(self._batch.req_ids, runner.decode_query_len)
        self._hidden_states = state.hidden_states[: self._batch.num_tokens]
        self._host_seq_lens = self._batch.seq_lens_cpu_upper_bound.numpy()[: self._batch.num_reqs]

    def is_repeated_by(self, step: SchedulerOutput) -> bool:
        """Returns whether `step` has the same requests, and no news of any but their new pages."""
        return step.num_scheduled_tokens == self._scheduled and not (
            step.scheduled_new_reqs
            or step.finished_req_ids
            or step.preempted_req_ids
            or step.scheduled_encoder_inputs
            or step.encoder_input_updates
            or step.free_encoder_mm_hashes
            or not _drafts_in_full(self._runner, step)
        )

    def execute(self, step: SchedulerOutput) -> ExecuteModelState:
        """Queues the model's step, and returns what the runner's sample_tokens() goes on from."""
        runner, batch = self._runner, self._batch
        tables, requests = runner.block_tables, runner.req_states
        runner.draft_tokens_handler.begin_step(step)
        runner.update_requests(step)
        batch.num_computed_tokens_np = requests.num_computed_tokens_np[batch.idx_mapping_np]
        np.add(batch.num_computed_tokens_np, runner.decode_query_len, out=self._host_seq_lens)
        has_new_pages = any(step.scheduled_cached_reqs.new_block_ids)
        if has_new_pages:
            tables.apply_staged_writes()
        if has_new_pages or tables.has_sliding_window_groups:
            tables.gather_block_tables(
                batch.idx_mapping,
                batch.num_reqs_after_padding,
                num_computed_tokens=requests.num_computed_tokens.gpu,
            )
        self._advance()
        runner.model_state.preprocess_state(
            batch, (), runner.kv_cache_config, requests.num_computed_tokens.gpu
        )
        if runner.uses_inputs_embeds:
            runner.model_state.prepare_inputs_embeds({}, batch, requests)
        runner.kv_connector.pre_forward(step, batch)
        runner.cudagraph_manager.run_fullgraph(self._bucket)
        runner.kv_connector.finish_forward()
        return self._state

    def logits(self) -> Tensor:
        """Returns the logits [num_tokens, vocab_size] of the step that was queued last."""
        return self._runner.model_state.compute_sample_logits(self._hidden_states)

    def _advance(self) -> None:
        runner, batch, device = self._runner, self._batch, current_device()
        tables, rope = runner.block_tables, getattr(runner.model_state, "rope_state", None)
        threads = device.manifest.subgroup_size
        device.kernels["advance_decode"].launch(
            ceil_div(tables.num_kv_cache_groups * batch.num_tokens, threads),
            threads,
            input_ids=batch.input_ids,
            positions=batch.positions,
            axis_positions=rope and rope.positions,
            seq_lens=batch.seq_lens,
            slots=tables.slot_mappings,
            idx_mapping=batch.idx_mapping,
            computed=runner.req_states.num_computed_tokens.gpu,
            last_sampled=runner.req_states.last_sampled_tokens,
            drafts=runner.req_states.draft_tokens,
            shifts=rope and rope.prefill_delta.gpu,
            tables=tables.block_table_ptrs,
            strides=tables.block_table_strides,
            page_sizes=tables.block_sizes_tensor,
            enabled=tables.slot_mapping_enabled,
            axes_stride=rope.positions.stride(0) if rope else 0,
            slots_stride=tables.slot_mappings.stride(0),
            requests=batch.num_reqs,
            width=runner.decode_query_len,
            groups=tables.num_kv_cache_groups,
            axes=rope.num_dims if rope else 0,
        )
