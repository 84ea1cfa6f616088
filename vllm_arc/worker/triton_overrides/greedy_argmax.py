"""Greedy sampling of draft tokens."""

import torch
from torch import Tensor

from vllm_arc.ops import sampling


def greedy_argmax(
    logits: Tensor,  # [num_logits, vocab_size]
) -> Tensor:
    """Returns the index of each row's first largest logit, as int64 [num_logits]."""
    # A negative request slot makes a row greedy.
    no_request = logits.new_full(logits.shape[:1], -1, dtype=torch.int64)
    return sampling.sample(logits, no_request, None, None, None)
