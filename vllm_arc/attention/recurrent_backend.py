"""The per-step metadata of recurrent layers, on vLLM's hybrid cache."""

from dataclasses import replace
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend
from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionBackend
from vllm.v1.attention.backends.short_conv_attn import ShortConvAttentionBackend
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_arc.ops.row_launch import launch_per_request
from vllm_arc.ops.state_pages import StateBatch


def _page_tokens(config: VllmConfig) -> int:
    """Returns the tokens between the states that prefix caching keeps, or 0 if it is off."""
    cache = config.cache_config
    return cache.mamba_block_size if cache.enable_prefix_caching else 0


class StateBatchBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # it is abstract in the base class
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> StateBatch:
        step, short = common_attn_metadata, 1 + self.vllm_config.num_speculative_tokens
        has_long = step.max_query_len > short
        return StateBatch(
            kv_lens=step.seq_lens[: step.num_reqs],
            cu_q_lens=step.query_start_loc[: step.num_reqs + 1],
            page_table=step.block_table_tensor,
            page_tokens=_page_tokens(self.vllm_config),
            short_tokens=short,
            has_short=not has_long or int(step.query_start_loc_cpu.diff().min()) <= short,
            has_long=has_long,
        )


class GatedDeltaBackend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[StateBatchBuilder]:
        return StateBatchBuilder


class Mamba2Backend(Mamba2AttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[StateBatchBuilder]:
        return StateBatchBuilder


class ShortConvBackend(ShortConvAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[StateBatchBuilder]:
        return StateBatchBuilder


class HybridModelState(DefaultModelState):
    """Replaces vLLM's MambaHybridModelState, which copies states between pages around each step.

    Our kernels read a state from one page and write it to another, so nothing is copied. This only
    tracks how much of its last step a request keeps, after its drafts were verified.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._speculates = self.vllm_config.num_speculative_tokens > 0
        self._sources = torch.zeros(self.max_num_reqs, dtype=torch.int32, device=self.device)
        self._prefill_lens = torch.zeros_like(self._sources)
        self._journals = self._sources.new_zeros((self.max_num_reqs, 2))
        self._last_steps = self._sources.new_zeros((self.max_num_reqs, 2))

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        if self._speculates:
            self._last_steps[req_index].zero_()
            self._prefill_lens[req_index].fill_(len(new_req_data.prefill_token_ids))

    def preprocess_state(self, input_batch: Any, *args: Any, **kwargs: Any) -> None:
        if self._speculates:
            launch_per_request(
                "locate_states",
                input_batch.idx_mapping,
                sources=self._sources,
                journals=self._journals,
                prefill_lens=self._prefill_lens,
                last_steps=self._last_steps,
                cu_q_lens=input_batch.query_start_loc,
                seq_lens=input_batch.seq_lens,
                page_tokens=_page_tokens(self.vllm_config),
            )

    def prepare_attn(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        batches = super().prepare_attn(*args, **kwargs)
        if not self._speculates:
            return batches
        shared = {id(batch): batch for batch in batches.values() if isinstance(batch, StateBatch)}
        found: dict[str, Any] = {"sources": self._sources, "journals": self._journals}
        located = {key: replace(batch, **found) for key, batch in shared.items()}
        return {name: located.get(id(batch), batch) for name, batch in batches.items()}
