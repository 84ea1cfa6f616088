"""Drafts tokens by looking up n-grams in each request's own history."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

from vllm_arc.ops.row_launch import launch_groups


class NgramSpeculator(NgramGPUSpeculator):
    """vLLM's n-gram speculator on our kernel (csrc/runner/speculation.hpp)."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device, req_states: Any) -> None:
        # The base class's constructor is skipped because it requires Triton.
        self._settings, self._requests = vllm_config.speculative_config, req_states

    def propose(
        self, input_batch: Any, *args: Any, dummy_run: bool = False, **kwargs: Any
    ) -> Tensor:
        """Returns the draft tokens, [num_reqs, num_speculative_tokens]."""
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
