"""Counts NaN logits, by which the scheduler knows to fail a request."""

from torch import Tensor

from vllm_arc.ops import sampling


def get_num_nans(
    logits: Tensor,  # [num_logits, vocab_size]
) -> Tensor:
    """Returns the number of NaNs in each row, as int32 [num_logits]."""
    return sampling.count_nans(logits)
