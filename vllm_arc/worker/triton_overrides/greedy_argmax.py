"""Greedy sampling of draft tokens."""

from torch import Tensor

from vllm_arc.ops import sampling


def greedy_argmax(
    logits: Tensor,  # [num_logits, vocab_size]
) -> Tensor:
    """Returns the index of each row's first largest logit, as int64 [num_logits]."""
    return sampling.draw(logits, None, sampling.Noise())
