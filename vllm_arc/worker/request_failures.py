"""Detects requests that must end with an error.

The worker can pass the scheduler only one integer for each request: vLLM's count of NaN logits.
Negative values of that count carry our other reasons, which vllm_arc.scheduler logit_bias.
"""

from typing import Any

import torch
from torch import Tensor

from vllm_arc.ops import sampling
from vllm_arc.scheduler import NO_TOKEN_LEFT
from vllm_arc.worker.logits_rows import logits_rows


class EmptyMaskDetector:
    """Detects a request whose constraints mask every token, which would otherwise get token 0."""

    def __init__(self, sampler: Any) -> None:
        self._sampler, self._process = sampler, sampler.apply_sampling_params
        self._empty_rows: list[Tensor] | None = None
        self._batch, self._is_constrained = None, False
        sampler.apply_sampling_params = self._process_and_check

    def begin(self, input_batch: Any, has_grammar: bool) -> None:
        """Decides whether this step needs the check.

        Penalties, top-k and top-p always leave a token, so most steps do not.
        """
        if input_batch is not self._batch:  # a steady decode step repeats its batch
            logit_bias, _, bad_words, *custom = self._sampler.logits_processors
            self._batch, slots = input_batch, input_batch.idx_mapping_np
            self._is_constrained = bool(
                custom
                or logit_bias.use_logit_bias[slots].any()
                or bad_words.num_bad_words.np[slots].any()
            )
        self._empty_rows = [] if has_grammar or self._is_constrained else None
        self._sampler.is_watched = self._empty_rows is not None

    def _process_and_check(self, *args: Any, **kwargs: Any) -> Tensor:
        logits = self._process(*args, **kwargs)
        if self._empty_rows is not None:
            self._empty_rows.append(sampling.count_nans(logits, if_all_masked=1))
        return logits

    def end(self, output: Any, input_batch: Any, max_rows: int) -> None:
        """Sets `output.num_nans` to NO_TOKEN_LEFT for each request that had no token to choose.

        Only rows of logits that gave a token count, and not those after a rejected draft. A request
        has at most `max_rows` rows.
        """
        empty_rows, self._empty_rows = self._empty_rows, None
        if empty_rows:
            rows, depths = logits_rows(input_batch.cu_num_logits, max_rows)
            taken = depths < output.num_sampled[:, None]
            stuck = (torch.cat(empty_rows)[rows].bool() & taken).any(1)
            output.num_nans.masked_fill_(stuck & (output.num_nans == 0), NO_TOKEN_LEFT)
