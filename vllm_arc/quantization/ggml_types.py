"""Reads the blocks of any of GGUF's quantized types into a weight in plain form.

A type that has no kernels is requantized. Its format is the smallest that adds at most a tenth to
the squared error that the type already has against the original weights.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vllm_arc.ops import gguf_blocks
from vllm_arc.ops.launch_geometry import K_TILE_SIZE, ceil_div
from vllm_arc.ops.weight_formats import NVFP4, QuantizedWeight, WeightFormat

Q3_K, Q4_K = gguf_blocks.FORMATS["Q3_K"], gguf_blocks.FORMATS["Q4_K"]
CONVERTED = {
    **dict.fromkeys(("TQ1_0", "TQ2_0", "IQ1_S"), Q3_K),
    **dict.fromkeys(("Q2_K", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), Q4_K),
}
# The format on the card of each type that is served.
FORMATS: dict[str, WeightFormat] = {**gguf_blocks.FORMATS, "NVFP4": NVFP4, **CONVERTED}
_BYTES_IN_A_PIECE = 1 << 21


def as_tensor(type_name: str) -> Tensor:
    """Returns a type's name in a form that passes through a model's loader."""
    return torch.tensor(list(type_name.encode()), dtype=torch.uint8, device="cpu")


def name_in(tensor: Tensor) -> str:
    return bytes(tensor.tolist()).decode()


def _values(type_name: str, blocks: Tensor) -> Tensor:
    """Returns float32 [n, k]. Transformers decodes on the device, but lacks the ternary types."""
    import gguf
    from transformers.integrations.gguf.dequant import dequantize

    kind = gguf.GGMLQuantizationType[type_name]
    if type_name.startswith("TQ"):
        return torch.from_numpy(gguf.dequantize(blocks.cpu().numpy(), kind)).to(blocks.device)
    return dequantize(blocks.contiguous(), kind.value).view(len(blocks), -1)


def _grids(groups: Tensor, weight_format: WeightFormat) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the step and the first level of each grid that is tried for groups [..., size]."""
    least, most = groups.aminmax(dim=-1, keepdim=True)
    if weight_format is Q3_K:  # its levels are -4 to 3 steps, and a step may be negative
        extreme = torch.where(most > -least, most, least)
        for steps in (4, 3.5, 3):
            yield extreme / -steps, extreme / steps * 4
        return
    least = least.clamp(max=0)  # the minimums of a K tile share their sign
    yield (most - least) / 15, least
    # The IQ types hold odd multiples of a group's unit, or nearly so. One of these grids has them.
    for multiple in (15.5, 15, 13, 11, 9, 7):
        step = torch.maximum(most, -least) * 2 / multiple
        yield step, -7.5 * step


def _codes(groups: Tensor, step: Tensor, first: Tensor, bits: int) -> Tensor:
    return ((groups - first) / step).nan_to_num_(0).round_().clamp_(0, (1 << bits) - 1)


def _in_two_levels(per_group: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """Splits [n, K tiles, groups, 1] into whole numbers and one fp16 scale for each K tile."""
    block = (per_group.abs().amax(2, keepdim=True) / largest).half().float()
    return (per_group / block).nan_to_num_(0).round_().clamp_(-largest, largest), block


def _requantize(values: Tensor, weight_format: WeightFormat) -> QuantizedWeight:
    n, size, bits = len(values), weight_format.group_sizes[0], weight_format.bits
    groups = values.view(n, -1, K_TILE_SIZE // size, size)
    steps, firsts = map(torch.stack, zip(*_grids(groups, weight_format), strict=True))
    errors = [
        (_codes(groups, step, first, bits) * step + first - groups).square_().sum(-1, keepdim=True)
        for step, first in zip(steps, firsts, strict=True)
    ]
    best = torch.stack(errors).argmin(0, keepdim=True)
    step, first = steps.gather(0, best)[0], firsts.gather(0, best)[0]
    mins = None
    if weight_format is Q3_K:
        scales, block = _in_two_levels(step, 31)
        blocks, first = [block], scales * block * -weight_format.zero_code
    else:
        (scales, block), (mins, of_mins) = _in_two_levels(step, 127), _in_two_levels(-first, 127)
        blocks, first = [block, -of_mins], mins * -of_mins
    return QuantizedWeight(
        weight_format,
        _codes(groups, scales * block, first, bits).byte().view(n, -1),
        scales.to(torch.int8).view(n, -1),
        size,
        mins=None if mins is None else mins.to(torch.int8).view(n, -1),
        block_scales=torch.cat(blocks, -1)[:, :, 0],
    )


def _read_nvfp4(data: Tensor, scale: Tensor | None) -> QuantizedWeight:
    """A block has four E4M3 scales, and then for each of them 16 codes, low nibbles first."""
    scales, octets = data.unflatten(1, (-1, 36)).split([4, 32], 2)
    runs = octets.unflatten(2, (4, 8))
    codes = torch.cat([runs & 15, runs >> 4], -1).flatten(1)
    shape = len(data), ceil_div(codes.shape[1], K_TILE_SIZE), 1
    whole = torch.full(shape, 1.0 if scale is None else float(scale), device=data.device).float()
    return QuantizedWeight(NVFP4, codes, scales.flatten(1), 16, block_scales=whole)


def read(type_name: str, data: Tensor, scale: Tensor | None = None) -> QuantizedWeight:
    """Returns the weight that uint8 [n, bytes of a row] holds. Only NVFP4 has a `scale`."""
    if type_name == "NVFP4":
        return _read_nvfp4(data, scale)
    if type_name not in CONVERTED:
        return gguf_blocks.read(type_name, data)
    # A few rows at a time, so that the float32 copies stay small.
    pieces = [
        _requantize(_values(type_name, rows), CONVERTED[type_name])
        for rows in data.split(max(_BYTES_IN_A_PIECE // data.shape[1], 1))
    ]
    joined: dict[str, Any] = {
        name: torch.cat([piece.tensors[name] for piece in pieces]) for name in pieces[0].tensors
    }
    return replace(pieces[0], **joined)
