"""Makes the self-test's operands on the host and copies them to the device."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.ops.launch_geometry import K_TILE_SIZE
from vllm_arc.ops.weight_formats import FP8, NVFP4, QuantizedWeight, WeightFormat

Pairs = Iterator[tuple[Tensor, Tensor]]


def copied(value: Any, to: torch.device) -> Any:
    """Copies a tensor, or the tensors of a dataclass, to a device. Other values pass through."""
    if isinstance(value, Tensor):
        return value.to(to, copy=True)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: copied(getattr(value, f.name), to) for f in fields(value)})
    return value


def to_device(value: Any) -> Any:
    return copied(value, current_device().torch_device)


def compare(ours: Any, oracle: Any, *operands: object) -> Pairs:
    """Runs `ours` on the device and `oracle` on the host, and pairs their results."""
    actual, expected = ours(*map(to_device, operands)), oracle(*operands)
    yield from (
        zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
    )


def randn(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape).to(dtype)


def ints(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def random_weight(
    dtype: torch.dtype, weight_format: WeightFormat, group_size: int, n: int, k: int
) -> QuantizedWeight:
    """Returns a random quantized weight [n, k], with zero points if its format has them."""
    codes, shape = (
        torch.randint(1 << weight_format.bits, (n, k), dtype=torch.uint8),
        (n, k // group_size),
    )
    scales, zeros = (torch.rand(shape) + 0.5) / (8 << weight_format.bits), None
    if weight_format.coding:
        return _with_block_scales(weight_format, codes, scales)
    if weight_format == FP8:
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    if weight_format.scale_dtype == torch.uint8:  # E8M0
        scales = torch.randint(119, 123, shape)
    if weight_format.is_integer:
        zeros = torch.randint(1 << weight_format.bits, shape, dtype=torch.uint8)
    return QuantizedWeight(
        weight_format, codes, scales.to(weight_format.scale_dtype or dtype), group_size, zeros
    )


def _with_block_scales(
    weight_format: WeightFormat, codes: Tensor, sizes: Tensor
) -> QuantizedWeight:
    """Returns a weight in a block format whose groups' scales are about `sizes` [n, groups]."""
    coding, group_size = weight_format.coding, weight_format.group_sizes[0]
    assert coding
    if weight_format.kernels == "iq4_xs":  # its codes stand for up to 127
        sizes = sizes / 16
    middle = -(1 << weight_format.bits - 1)
    if not coding.block_scales:
        mins = (middle * sizes.flip(0)).half() if coding.has_mins else None
        return QuantizedWeight(weight_format, codes, sizes.half(), group_size, mins=mins)
    scales, mins = torch.randint(-32, 32, sizes.shape, dtype=torch.int8), None
    blocks = sizes[:, :: K_TILE_SIZE // group_size, None] / 32
    if coding.has_mins:
        scales, mins = scales + 32, scales.flip(0) + 32
        blocks = torch.cat([blocks, middle * blocks.flip(0)], -1)
    if weight_format == NVFP4:
        scales = scales.to(torch.float8_e4m3fn).view(torch.uint8)
    return QuantizedWeight(
        weight_format, codes, scales, group_size, None, mins, blocks.half().float()
    )
