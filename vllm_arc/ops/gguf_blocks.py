"""Reads the blocks of GGUF's quantized types into weights in plain form, with the same values.

Each reader takes blocks as uint8 [count, bytes] and returns the tensors of a QuantizedWeight whose
rows are those blocks. Every number in a block is little-endian.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_arc.ops.launch_geometry import K_TILE_SIZE
from vllm_arc.ops.weight_formats import WEIGHT_FORMATS, QuantizedWeight

_VALUES_IN_A_PIECE = 1 << 25
_SUPER_BLOCK = 256

Tensors = dict[str, Tensor]


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks bytes [count, size] that come in runs of `run` bytes. A run holds `run` values in the
    lowest `bits` of its bytes, the next `run` values in the bits above, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return (data.unflatten(1, (-1, 1, run)) >> shifts & (1 << bits) - 1).flatten(1)


def _halves(data: Tensor) -> Tensor:
    # A copy, because a field may start at an odd address.
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _block_scales(data: Tensor) -> Tensor:
    """Repeats a super-block's fp16 scales for each of its K tiles."""
    return _halves(data).float()[:, None].repeat(1, _SUPER_BLOCK // K_TILE_SIZE, 1)


def _small_block(blocks: Tensor, has_min: bool, has_fifth_bits: bool) -> Tensors:
    """Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL."""
    scale, low, fifth_bits, nibbles = blocks.split([2, 2 * has_min, 4 * has_fifth_bits, 16], 1)
    tensors = {"codes": _fields(nibbles, 4, 16), "scales": _halves(scale)}
    if has_fifth_bits:
        tensors["codes"] |= _fields(fifth_bits, 1, 1) << 4
    return tensors | {"mins": _halves(low)} if has_min else tensors


def _q8_0(blocks: Tensor) -> Tensors:
    return {"codes": blocks[:, 2:] ^ 128, "scales": _halves(blocks[:, :2])}


def _mxfp4(blocks: Tensor) -> Tensors:
    return {"codes": _fields(blocks[:, 1:], 4, 16), "scales": blocks[:, :1]}


def _q3_k(blocks: Tensor) -> Tensors:
    high, low, low_scales, high_scales, block = blocks.split([32, 64, 8, 4, 2], 1)
    scales = _fields(low_scales, 4, 8) | _fields(high_scales, 2, 4) << 4
    return {
        "codes": _fields(low, 2, 32) | _fields(high, 1, 32) << 2,
        "scales": scales.view(torch.int8) - 32,
        "block_scales": _block_scales(block),
    }


def _with_mins(blocks: Tensor, has_fifth_bits: bool) -> Tensors:
    """Q4_K and Q5_K."""
    block, early, late, fifth_bits, nibbles = blocks.split([4, 8, 4, 32 * has_fifth_bits, 128], 1)
    codes = _fields(nibbles, 4, 32)
    if has_fifth_bits:
        codes |= _fields(fifth_bits, 1, 32) << 4
    # Eight bytes hold the 6-bit scales and then minimums of the first four groups. Their spare bits
    # complete the nibbles that the other four groups have.
    halves = early & 63, _fields(late, 4, 4) | early >> 6 << 4
    scales, mins = torch.cat([half.view(-1, 2, 4) for half in halves], 2).view(torch.int8).unbind(1)
    block_scales = _block_scales(block)
    block_scales[..., 1].neg_()  # the file's minimums are subtracted
    return {"codes": codes, "scales": scales, "mins": mins, "block_scales": block_scales}


def _q6_k(blocks: Tensor) -> Tensors:
    low, high, scales, block = blocks.split([128, 64, 16, 2], 1)
    return {
        "codes": _fields(low, 4, 64) | _fields(high, 2, 32) << 4,
        "scales": scales.view(torch.int8),
        "block_scales": _block_scales(block),
    }


def _iq4_xs(blocks: Tensor) -> Tensors:
    block, high_scales, low_scales, nibbles = blocks.split([2, 2, 4, 128], 1)
    scales = _fields(low_scales, 4, 1) | _fields(high_scales, 2, 1) << 4
    return {
        "codes": _fields(nibbles, 4, 16),
        "scales": scales.view(torch.int8) - 32,
        "block_scales": _block_scales(block),
    }


class BlockType(NamedTuple):
    values: int  # in a block
    bytes: int
    read: Callable[[Tensor], Tensors]


TYPES = {
    "Q4_0": BlockType(32, 18, partial(_small_block, has_min=False, has_fifth_bits=False)),
    "Q4_1": BlockType(32, 20, partial(_small_block, has_min=True, has_fifth_bits=False)),
    "Q5_0": BlockType(32, 22, partial(_small_block, has_min=False, has_fifth_bits=True)),
    "Q5_1": BlockType(32, 24, partial(_small_block, has_min=True, has_fifth_bits=True)),
    "Q8_0": BlockType(32, 34, _q8_0),
    "Q3_K": BlockType(_SUPER_BLOCK, 110, _q3_k),
    "Q4_K": BlockType(_SUPER_BLOCK, 144, partial(_with_mins, has_fifth_bits=False)),
    "Q5_K": BlockType(_SUPER_BLOCK, 176, partial(_with_mins, has_fifth_bits=True)),
    "Q6_K": BlockType(_SUPER_BLOCK, 210, _q6_k),
    "IQ4_NL": BlockType(32, 18, partial(_small_block, has_min=False, has_fifth_bits=False)),
    "IQ4_XS": BlockType(_SUPER_BLOCK, 136, _iq4_xs),
    "MXFP4": BlockType(32, 17, _mxfp4),
}
FORMATS = {name: WEIGHT_FORMATS[name.lower()] for name in TYPES}


def read(type_name: str, data: Tensor) -> QuantizedWeight:
    """Returns the weight that uint8 [n, bytes in a row] holds, on the same device."""
    block, weight_format = TYPES[type_name], FORMATS[type_name]
    if (
        data.dtype != torch.uint8
        or data.ndim != 2
        or not data.numel()
        or data.shape[1] % block.bytes
    ):
        raise ValueError(
            f"its {type_name} data must be rows of whole {block.bytes}-byte blocks, not "
            f"{data.dtype} {list(data.shape)}"
        )
    n, per_row = len(data), data.shape[1] // block.bytes
    # A few rows at a time, so that the temporaries stay small.
    step = max(_VALUES_IN_A_PIECE // (per_row * block.values), 1)
    whole: Tensors = {}
    for start in range(0, n, step):
        rows = data[start : start + step]
        for name, tensor in block.read(rows.reshape(-1, block.bytes)).items():
            piece = tensor.reshape(len(rows), -1, *tensor.shape[2:])
            if not start:
                whole[name] = piece.new_empty((n, *piece.shape[1:]))
            whole[name][start : start + step] = piece
    return QuantizedWeight(weight_format, group_size=weight_format.group_sizes[0], **whole)
