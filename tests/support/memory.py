"""Makes a kernel's mistakes with memory visible."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_arc.device import current_device

_GUARD_BYTES = 512
_POISON = 0xFF  # NaN in every floating-point type
_ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty)


class GuardedMemory(TorchDispatchMode):
    """Every uninitialised tensor starts as NaN and lies between guards of NaN, which must be
    intact at the end. So an unwritten output, a stray write and a stray read all show."""

    def __init__(self):
        super().__init__()
        self._buffers = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.overloadpacket not in _ALLOCATIONS or not result.is_contiguous():
            return result
        size = result.numel() * result.element_size()
        if size > 1 << 28 or result.is_meta:  # so large a one is sparse, to reach far addresses
            return result
        buffer = torch.full(
            (size + 2 * _GUARD_BYTES,),
            _POISON,
            dtype=torch.uint8,
            device=result.device,
            pin_memory=bool((kwargs or {}).get("pin_memory")),
        )
        self._buffers.append(buffer)
        return buffer[_GUARD_BYTES : _GUARD_BYTES + size].view(result.dtype).view(result.shape)

    def check(self):
        for buffer in self._buffers:
            guards = torch.cat([buffer[:_GUARD_BYTES], buffer[-_GUARD_BYTES:]])
            assert (guards == _POISON).all(), "a kernel wrote outside a tensor"


def place(values, dtype=None):
    """A copy on the device under test, between guards."""
    if values is None:
        return None
    values = torch.as_tensor(values, dtype=dtype)
    where = current_device().torch_device
    return torch.empty(values.shape, dtype=values.dtype, device=where).copy_(values)


def random(*shape, dtype, scale=1.0):
    return place(torch.randn(shape) * scale, dtype)


def assert_matches(actual, expected, roundings=1.0):
    """`actual` is `expected` (float32) to within that many roundings to its dtype: of the value
    itself, plus of its row's typical size, which is what cancellation in a sum is relative to."""
    assert actual.shape == expected.shape
    error = (actual.float() - expected).abs()
    typical = expected.norm(dim=-1, keepdim=True) / math.sqrt(max(expected.shape[-1], 1))
    limits = torch.finfo(actual.dtype)
    allowed = roundings * limits.eps * (0.51 * expected.abs() + 0.25 * typical + limits.tiny)
    wrong = ~(error <= allowed)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} values differ, first at "
        f"{wrong.nonzero()[0].tolist()}; the worst by {float((error / allowed).max()):.1f} times "
        "the tolerance"
    )
