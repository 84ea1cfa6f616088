"""Quantizes 16-bit weights. The result is plain tensors; quantized_linear.pack() arranges them."""

import torch

from vllm_arc.ops.plans import ceil_div

GROUP_SIZES = (128, 64, 32)


def group_size_for(k: int) -> int:
    """The largest group that divides k. If none does, the last group of 32 is short."""
    return next((size for size in GROUP_SIZES if k % size == 0), GROUP_SIZES[-1])


def sym_int4(weight: torch.Tensor, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes (uint8 [n, k], 0 to 15) and scales ([n, groups]); a weight is (code - 8) * scale."""
    n, k = weight.shape
    groups = ceil_div(k, group_size)
    values = torch.nn.functional.pad(weight.float(), (0, groups * group_size - k))
    values = values.view(n, groups, group_size)
    # The extreme value takes the code -8, whichever its sign, so that all 16 codes are used.
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    scales = (torch.where(high > -low, high, low) / -8).to(weight.dtype)
    divisor = torch.where(scales == 0, 1.0, scales.float())
    codes = (values / divisor).round_().clamp_(-8, 7).add_(8).to(torch.uint8)
    return codes.view(n, -1)[:, :k], scales.squeeze(-1)
