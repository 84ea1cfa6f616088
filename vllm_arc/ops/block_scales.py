"""Packs the scales of a block format into the words that csrc/gemm/block_scales.hpp reads."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_arc.ops.launch_geometry import K_TILE_SIZE
from vllm_arc.ops.weight_formats import QuantizedWeight


def _bytes(values: Tensor) -> Tensor:
    """Returns the bytes of values [..., count], as [..., count * item size]."""
    return values.flatten().view(torch.uint8).view(*values.shape[:-1], -1)


def words_of(weight: QuantizedWeight) -> Tensor:
    """Returns int32 [n, K tiles * words]. Groups past the end of the weight get zeros."""
    coding, groups = weight.format.coding, K_TILE_SIZE // weight.group_size
    assert coding

    def by_half(per_group: Tensor) -> Tensor:
        """Maps [n, groups] to [n, K tiles, 2, groups in half a K tile]."""
        full = pad(per_group.to(weight.format.scale_dtype), (0, -per_group.shape[1] % groups))
        return full.reshape(len(full), -1, 2, groups // 2)

    scales, blocks = by_half(weight.scales), weight.block_scales
    mins = None if weight.mins is None else by_half(weight.mins)
    if blocks is None:
        parts = [scales] if mins is None else [scales, mins]
    elif mins is not None:
        parts = [torch.stack([scales, mins], -1), blocks.half()]
    elif coding.name == "offset_bytes":
        parts = [scales.transpose(2, 3).view(torch.uint8) ^ 128, blocks.float()]
    elif coding.name == "signed_six_bits":
        shifts = 6 * torch.arange(4, device=scales.device, dtype=torch.int32)
        fields = ((scales.int() & 63) << shifts).sum(-1, dtype=torch.int32)
        parts = [fields | _bytes(blocks.half()).int() << 24]
    else:
        parts = [scales, blocks.float()]
    return torch.cat([_bytes(part.flatten(2)) for part in parts], -1).view(torch.int32).flatten(1)
