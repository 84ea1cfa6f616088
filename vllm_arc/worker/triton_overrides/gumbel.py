"""Temperature and Gumbel-max sampling."""

from torch import Tensor

from vllm_arc.ops import sampling


def gumbel_sample(
    logits: Tensor,  # [num_logits, vocab_size]
    expanded_idx_mapping: Tensor,  # [num_logits]
    temperature: Tensor,  # [max_num_reqs]
    seed: Tensor,  # [max_num_reqs]
    pos: Tensor,  # [num_logits]
    apply_temperature: bool,
    is_drafting: bool,
    **options: object,
) -> Tensor:
    """Returns one token for each row of logits.

    A draft gets the same noise as the target model's token, and its logits are not kept (see
    sampled_drafts.py).
    """
    if options.get("use_fp64") or options.get("bias") is not None:
        raise NotImplementedError("vllm-arc does not serve float64 or biased sampling.")
    return sampling.sample(logits, expanded_idx_mapping, temperature, seed, pos, apply_temperature)


def apply_temperature(
    logits: Tensor,  # [num_logits, vocab_size]
    expanded_idx_mapping: Tensor,  # [num_logits]
    temperature: Tensor,  # [max_num_reqs]
) -> None:
    """Divides each row by its request's temperature, in place."""
    sampling.process_logits(logits, expanded_idx_mapping, temperature, out=logits)
