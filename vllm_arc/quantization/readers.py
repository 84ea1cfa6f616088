"""Reads one linear layer's tensors, in any checkpoint layout, into plain form.

The config supplies only what the tensors cannot show: see CheckpointLayout. Bits and group sizes
come from the tensors' shapes, so a checkpoint may vary them by layer, or leave a layer in 16 bits.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from vllm_arc.ops.launch_geometry import K_TILE_SIZE, ceil_div
from vllm_arc.ops.weight_formats import FP8, INT4, INT8, MXFP4, NVFP4, QuantizedWeight
from vllm_arc.quantization import ggml_types

Tensors = Mapping[str, Tensor]

_UNQUANTIZED = (torch.float16, torch.bfloat16, torch.float32)
_GROUP_SIZES = (128, 64, 32, 256, 512, 1024)
_BLOCK = 128  # the side of a block that shares a scale, in block-quantized FP8
# Where in a word AWQ keeps each of its columns.
_AWQ_FIELDS = {4: [0, 4, 1, 5, 2, 6, 3, 7], 8: [0, 2, 1, 3]}

ACT_ORDER = (
    "grouped act-order (desc_act) is not served in experts. Use a checkpoint quantized without it, "
    "or with static groups"
)
# Activations stay in 16 bits unless the scheme is W8A8, and the shapes are known.
SPARE = ("input_scale", "input_global_scale", "input_zero_point", "weight_shape")


@dataclass(frozen=True)
class CheckpointLayout:
    """What a quantization_config says about a layer that its tensors do not."""

    # The layout of `qweight`. GPTQ stores each zero point minus one; its second version does not.
    words: Literal["gptq", "gptq_v2", "awq"] | None = None
    symmetric: bool = True
    int8_inputs: Literal["dynamic", "static"] | None = None  # how W8A8 scales its activations
    # compressed-tensors may keep the scales of a weight that it has rounded and stored in 16 bits.
    spare_scales: bool = False
    act_order: bool = False  # whether it needs a g_idx, to give each column its group
    int8_holds_int4: bool = False  # W4A8 stores each 4-bit weight in a byte


@dataclass(frozen=True)
class W8A8:
    """A weight in plain form whose layer also quantizes its activations to int8."""

    values: Tensor  # int8 [n, k]
    scales: Tensor  # [n]
    input_scale: float | None


def _fp4_words(tensors: Tensors) -> Tensor | None:
    """Returns the weight [n, k / 2] if it holds two 4-bit floats in each byte."""
    words = tensors.get("weight_packed", tensors.get("weight"))
    return words if words is not None and words.dtype == torch.uint8 else None


def _global_scale_name(tensors: Tensors) -> str | None:
    """Returns the name of an NVFP4 weight's global scale, and None for any other weight."""
    scales = tensors.get("weight_scale")
    if _fp4_words(tensors) is None or scales is None or scales.dtype != torch.float8_e4m3fn:
        return None
    return "weight_global_scale" if "weight_packed" in tensors else "weight_scale_2"


def missing(tensors: Tensors, layout: CheckpointLayout) -> list[str]:
    """Returns the names of the tensors that a layer still lacks, given those that it has."""
    if "qweight" in tensors or "qzeros" in tensors or "scales" in tensors:
        needed = ["qweight", "qzeros", "scales", *["g_idx"] * layout.act_order]
    elif "weight_type" in tensors:
        needed = ["weight"]
    elif "weight" in tensors and tensors["weight"].dtype in _UNQUANTIZED:
        needed = []
    else:
        needed = ["weight_packed" if "weight_packed" in tensors else "weight"]
        needed += [] if "weight_scale_inv" in tensors or not tensors else ["weight_scale"]
        needed += [] if layout.symmetric or layout.words else ["weight_zero_point"]
        needed += ["input_scale"] if layout.int8_inputs == "static" else []
        needed += ["weight_g_idx"] if layout.act_order and not layout.words else []
        needed += filter(None, [_global_scale_name(tensors)])
    return [name for name in needed if name not in tensors]


def _check_all_are_used(tensors: Tensors, layout: CheckpointLayout) -> None:
    known = {*SPARE, _global_scale_name(tensors)}
    if "qweight" in tensors:
        known |= {"qweight", "qzeros", "scales"}
    elif "weight_packed" in tensors:
        known |= {"weight_packed", "weight_scale", "weight_zero_point"}
    elif tensors["weight"].dtype not in _UNQUANTIZED or layout.spare_scales:
        scale = "weight_scale" if "weight_scale" in tensors else "weight_scale_inv"
        known |= {"weight", scale, "weight_zero_point"}
    else:
        known |= {"weight"}
    if extra := sorted(name for name in tensors if name not in known):
        raise ValueError(f"its {', '.join(extra)} does not belong to the format of its weight")


def _check_no_zero_points(tensors: Tensors, what: str) -> None:
    if "weight_zero_point" in tensors and tensors["weight_zero_point"].float().any():
        raise ValueError(f"{what} weights with zero points are not served")


def is_reordered(group_of_column: Tensor) -> bool:
    """Returns whether g_idx [k] shows that the columns were grouped in act-order."""
    return bool((group_of_column.diff() < 0).any())


def check_group_order(group_of_column: Tensor) -> None:
    """Raises ValueError if an expert's g_idx [k] is in act-order."""
    if is_reordered(group_of_column):
        raise ValueError(ACT_ORDER)


def _expect(name: str, tensor: Tensor, *shape: int) -> Tensor:
    if tensor.shape != shape:
        raise ValueError(
            f"its {name} is {list(tensor.shape)}, but the config implies {list(shape)}"
        )
    return tensor


def _unpack_bits(words: Tensor, bits: int) -> Tensor:
    """Unpacks the words along the last dimension to one value in each byte, lowest bits first."""
    octets = words.contiguous().view(torch.uint8)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)


def _bits(name: str, words: Tensor, dimension: int, values: int) -> int:
    """Infers the bits per value from the number of words that hold `values` values."""
    if words.dtype == torch.int32 and words.dim() == 2:
        for bits in (4, 8):
            if words.shape[dimension] == ceil_div(values * bits, 32):
                return bits
    raise ValueError(
        f"its {name} ({words.dtype}, {list(words.shape)}) does not hold {values} values of 4 or 8 "
        "bits a row; other widths are not served"
    )


def _group_size(scales: Tensor, k: int) -> int:
    groups = scales.shape[-1]
    for size in (k, *_GROUP_SIZES):
        if ceil_div(k, size) == groups:
            return size
    raise ValueError(f"{groups} groups in a row of {k} are not groups of {sorted(_GROUP_SIZES)}")


def _row_scales(scales: Tensor, n: int, k: int) -> Tensor:
    """Returns scales [n, groups] from per-tensor, per-channel, per-group or per-block scales."""
    if scales.numel() == 1:
        return scales.reshape(1, 1).expand(n, 1)
    high, wide = ceil_div(n, _BLOCK), ceil_div(k, _BLOCK)
    if scales.shape in ((high, wide), (high, 1, wide, 1)):
        return scales.reshape(high, wide).repeat_interleave(_BLOCK, dim=0)[:n]
    if scales.shape in ((n,), (1, n)):
        return scales.reshape(n, 1)
    return _expect("scale", scales, n, scales.shape[-1])


def _integer_weight(
    bits: int, codes: Tensor, scales: Tensor, zeros: Tensor | None
) -> QuantizedWeight:
    size = _group_size(scales, codes.shape[1])
    return QuantizedWeight(INT4 if bits == 4 else INT8, codes, scales, size, zeros)


def _read_gptq_or_awq(
    tensors: Tensors, layout: CheckpointLayout, n: int, k: int
) -> QuantizedWeight:
    words, scales = tensors["qweight"], tensors["scales"]
    if layout.words is None:
        raise ValueError("it has a qweight, which its quantization_config does not describe")
    if layout.words == "awq":
        bits = _bits("qweight", words, 1, n)

        def columns(packed: Tensor) -> Tensor:
            fields = _unpack_bits(packed, bits).unflatten(1, (-1, 32 // bits))
            return fields[..., _AWQ_FIELDS[bits]].flatten(1)[:, :n].T

        codes, zeros = columns(words), columns(tensors["qzeros"])
    else:
        bits = _bits("qweight", words, 0, k)
        codes, zeros = (
            _unpack_bits(words.T, bits)[:, :k],
            _unpack_bits(tensors["qzeros"], bits)[:, :n].T,
        )
        middle = 1 << (bits - 1)
        # Writers of symmetric checkpoints disagree about whether to subtract that one.
        if layout.words == "gptq" and not (layout.symmetric and (zeros == middle).all()):
            zeros = (zeros + 1) & (2 * middle - 1)
    _expect("unpacked qweight", codes, n, k)
    return _integer_weight(bits, codes, _expect("scales", scales, len(scales), n).T, zeros)


def _zero_points(tensors: Tensors, bits: int, n: int) -> Tensor | None:
    if (zeros := tensors.get("weight_zero_point")) is None:
        return None
    if zeros.dtype == torch.int32:
        return _unpack_bits(zeros.T, bits)[:, :n].T
    groups = zeros.shape[-1] if zeros.dim() == 2 else 1
    return (zeros.int() + (1 << (bits - 1))).byte().reshape(-1, groups).expand(n, -1)


def _read_fp4(tensors: Tensors, words: Tensor, n: int, k: int) -> QuantizedWeight:
    scales = tensors["weight_scale" if "weight_scale" in tensors else "weight_scale_inv"]
    name = _global_scale_name(tensors)
    if scales.dtype != torch.uint8 and not name:
        raise ValueError(f"4-bit floats with {scales.dtype} scales are neither MXFP4 nor NVFP4")
    _check_no_zero_points(tensors, "FP4")
    codes = _unpack_bits(_expect("weight", words, n, k // 2), 4)
    if not name:
        return QuantizedWeight(MXFP4, codes, scales, MXFP4.group_sizes[0])
    # ModelOpt multiplies by its global scale, and compressed-tensors divides by its own.
    stored = _expect(name, tensors[name].flatten(), 1).float()
    whole = stored if name == "weight_scale_2" else 1 / stored
    size, scales = NVFP4.group_sizes[0], scales.view(torch.uint8)
    if scales.shape == (n, k // (2 * size)):  # ModelOpt's W4A8 has groups of twice that size
        scales = scales.repeat_interleave(2, dim=1)
    per_tile = whole.repeat(n, ceil_div(k, K_TILE_SIZE), 1)
    return QuantizedWeight(NVFP4, codes, scales, size, block_scales=per_tile)


def _read_weight_packed(
    tensors: Tensors, layout: CheckpointLayout, n: int, k: int
) -> QuantizedWeight:
    words, scales = tensors["weight_packed"], tensors["weight_scale"]
    bits = _bits("weight_packed", words, 1, k)
    codes = _expect("unpacked weight", _unpack_bits(words, bits)[:, :k], n, k)
    return _integer_weight(bits, codes, _row_scales(scales, n, k), _zero_points(tensors, bits, n))


def _read_8_bit(
    tensors: Tensors, layout: CheckpointLayout, n: int, k: int
) -> QuantizedWeight | W8A8:
    weight = _expect("weight", tensors["weight"], n, k)
    stored = tensors["weight_scale" if "weight_scale" in tensors else "weight_scale_inv"]
    if not stored.is_floating_point() or weight.dtype not in (torch.int8, torch.float8_e4m3fn):
        raise ValueError(f"{weight.dtype} weights with {stored.dtype} scales are not served")
    scales, codes = _row_scales(stored, n, k), weight.view(torch.uint8)
    if weight.dtype != torch.int8:
        _check_no_zero_points(tensors, "FP8")
        return QuantizedWeight(FP8, codes, scales, _group_size(scales, k))
    if layout.int8_holds_int4:
        if ((codes := codes + 8) > 15).any():
            raise ValueError("its weight has values beyond the 4 bits that its config gives it")
        return _integer_weight(4, codes, scales, _zero_points(tensors, 4, n))
    if layout.int8_inputs is None:
        return _integer_weight(8, codes ^ 128, scales, _zero_points(tensors, 8, n))
    _check_no_zero_points(tensors, "W8A8")
    fixed = float(tensors["input_scale"]) if layout.int8_inputs == "static" else None
    return W8A8(weight, _expect("scale", scales, n, 1)[:, 0], fixed)


def _read_ggml_blocks(tensors: Tensors, n: int, k: int) -> QuantizedWeight:
    type_name = ggml_types.name_in(tensors["weight_type"])
    weight = ggml_types.read(type_name, tensors["weight"], tensors.get("weight_scale"))
    _expect("weight", weight.codes, n, k)
    return weight


def read(
    tensors: Tensors, layout: CheckpointLayout, n: int, k: int
) -> Tensor | QuantizedWeight | W8A8:
    """Returns the weight [n, k], once nothing is missing. Raises ValueError if a tensor does not
    fit."""
    if "weight_type" in tensors:
        return _read_ggml_blocks(tensors, n, k)
    _check_all_are_used(tensors, layout)
    if "qweight" in tensors:
        return _read_gptq_or_awq(tensors, layout, n, k)
    if (words := _fp4_words(tensors)) is not None:
        return _read_fp4(tensors, words, n, k)
    if "weight_packed" in tensors:
        return _read_weight_packed(tensors, layout, n, k)
    if tensors["weight"].dtype in _UNQUANTIZED:
        return _expect("weight", tensors["weight"], n, k)
    return _read_8_bit(tensors, layout, n, k)
