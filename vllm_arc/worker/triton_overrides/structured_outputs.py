"""Grammar bitmasks for structured outputs."""

from torch import Tensor

from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.sampling import launch_on_logits, logits_suffix


def _apply_grammar_bitmask_kernel(
    logits_ptr: Tensor,  # [num_logits, vocab_size]
    logits_stride: int,
    logits_indices_ptr: Tensor,  # [num_masks]
    cu_num_logits_ptr: Tensor,  # [num_reqs + 1]
    bitmask_ptr: Tensor,  # [num_masks, ceil(vocab_size / 32)]
    bitmask_stride: int,
    vocab_size: int,
    MASK_STRIDE: int,
    **_: object,
) -> None:
    """Masks, in place, the tokens whose bit is clear in the grammar's bitmask."""
    launch_on_logits(
        instance_name("grammar_mask", logits_suffix(logits_ptr)),
        logits_ptr,
        bitmask_ptr.shape[0],
        masks=bitmask_ptr,
        targets=logits_indices_ptr,
        cu_logits=cu_num_logits_ptr,
        masks_stride=bitmask_stride,
        masks_per_request=MASK_STRIDE,
        vocabulary=min(vocab_size, 32 * bitmask_stride),
    )
