"""Min-p filtering of logits."""

from torch import Tensor

from vllm_arc.ops import sampling


def apply_min_p(
    logits: Tensor,  # [num_logits, vocab_size]
    expanded_idx_mapping: Tensor,  # [num_logits]
    min_p: Tensor,  # [max_num_reqs]
) -> None:
    """Masks, in place, the tokens whose probability is under `min_p` times the largest."""
    truncation = sampling.Truncation(min_p=min_p)
    sampling.process_logits(logits, expanded_idx_mapping, truncation=truncation, out=logits)
