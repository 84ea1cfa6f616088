"""Checks that operations share."""

import torch

_SUFFIXES = {torch.float16: "f16", torch.bfloat16: "bf16"}


def suffix(dtype: torch.dtype) -> str:
    """The dtype's part of a kernel's name."""
    try:
        return _SUFFIXES[dtype]
    except KeyError:
        raise TypeError(f"vllm-arc's kernels take float16 and bfloat16, not {dtype}.") from None


def is_aligned(tensor: torch.Tensor, base: int = 16) -> bool:
    """Whether a 16-bit tensor starts on a multiple of `base` bytes, and its rows are contiguous
    and start on multiples of 16."""
    *outer, inner = tensor.stride()
    combined = 0
    for stride in outer:
        combined |= stride
    return inner == 1 and combined % 8 == 0 and tensor.data_ptr() % base == 0


def aligned(tensor: torch.Tensor, base: int = 16) -> torch.Tensor:
    """The tensor, or an aligned copy. Its rows must be a multiple of 8 long."""
    if is_aligned(tensor, base):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy whose last dimension is contiguous."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
