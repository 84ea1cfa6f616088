"""The dtypes and memory layouts that the kernels accept."""

import torch

_SUFFIXES = {torch.float16: "f16", torch.bfloat16: "bf16"}


def suffix(dtype: torch.dtype) -> str:
    """Returns the catalog's name for a 16-bit dtype. Raises TypeError for any other."""
    try:
        return _SUFFIXES[dtype]
    except KeyError:
        raise TypeError(f"vllm-arc's kernels take float16 and bfloat16, not {dtype}.") from None


def is_aligned(tensor: torch.Tensor) -> bool:
    """Returns whether each row of a 16-bit tensor is contiguous and 16-byte aligned."""
    *outer, inner = tensor.stride()
    combined = 0
    for stride in outer:
        combined |= stride
    return inner == 1 and combined % 8 == 0 and tensor.data_ptr() % 16 == 0


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor or a copy with aligned rows. Their length must be a multiple of 8."""
    return tensor if is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def packed_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor, or a copy that is contiguous and starts on a cache line."""
    if tensor.is_contiguous() and tensor.data_ptr() % 64 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor, or a copy whose last dimension is contiguous."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
