"""Top-k and top-p filtering of logits."""

from torch import Tensor

from vllm_arc.ops import sampling


def apply_top_k_top_p(
    logits: Tensor,  # [num_logits, vocab_size]
    k: Tensor | None,  # [num_logits]
    p: Tensor | None,  # [num_logits]
    has_topp_only_rows: bool = True,
) -> Tensor:
    """Returns the filtered logits, which are float32 unless both `k` and `p` are None."""
    if k is not None or p is not None:
        logits = logits.float()
        truncation = sampling.Truncation(k, p, None, has_topp_only_rows)
        sampling.process_logits(logits, None, truncation=truncation, out=logits)
    return logits
