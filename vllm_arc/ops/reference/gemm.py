"""References for linear layers, the weight formats and LoRA."""

from collections.abc import Callable

import torch
from torch.nn import functional

from vllm_arc.ops.launch_geometry import K_TILE_SIZE
from vllm_arc.ops.weight_formats import INT4, QuantizedWeight


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return functional.linear(x.float(), weight.float(), None if bias is None else bias.float())


def _e2m1(codes: torch.Tensor) -> torch.Tensor:
    magnitudes = codes.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32)
    return torch.cat([magnitudes, -magnitudes])[codes.long()]


def _e4m3(codes: torch.Tensor) -> torch.Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def _iq4(codes: torch.Tensor) -> torch.Tensor:
    table = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
    return codes.new_tensor(table, dtype=torch.float32)[codes.long()]


# For each format whose codes are not plain numbers: their float32 values, before scaling.
_CODE_VALUES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "fp8": _e4m3,
    "mxfp4": _e2m1,
    "nvfp4": _e2m1,
    "iq4_nl": _iq4,
    "iq4_xs": _iq4,
}
# The same for scales.
_SCALE_VALUES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "mxfp4": lambda exponents: 2 ** (exponents.float() - 127),
    "nvfp4": _e4m3,
}


def dequantize(weight: QuantizedWeight) -> torch.Tensor:
    """Returns the weight [n, k] in float32."""
    name, k = weight.format.name, weight.codes.shape[1]

    def per_weight(shared: torch.Tensor, size: int = weight.group_size) -> torch.Tensor:
        return shared.float().repeat_interleave(size, 1)[:, :k]

    def in_blocks(per_group: torch.Tensor, which: int) -> torch.Tensor:
        if weight.block_scales is None:
            return per_weight(per_group)
        return per_weight(per_group) * per_weight(weight.block_scales[..., which], K_TILE_SIZE)

    zeros = weight.format.zero_code if weight.zeros is None else per_weight(weight.zeros)
    values = _CODE_VALUES.get(name, torch.Tensor.float)(weight.codes) - zeros
    values *= in_blocks(_SCALE_VALUES.get(name, torch.Tensor.float)(weight.scales), 0)
    return values if weight.mins is None else values + in_blocks(weight.mins, 1)


def round_to_int4(weight: torch.Tensor, group_size: int) -> QuantizedWeight:
    """Quantizes by round-to-nearest, the baseline that sym_int4() improves on. The value of the
    largest magnitude in each group becomes -8."""
    n, k = weight.shape
    values = functional.pad(weight.float(), (0, -k % group_size)).view(n, -1, group_size)
    low, high = values.amin(-1), values.amax(-1)
    scales = (torch.where(high > -low, high, low) / -8).to(weight.dtype)
    codes = (values / scales[..., None]).nan_to_num().round().clamp(-8, 7) + 8
    return QuantizedWeight(INT4, codes.byte().view(n, -1)[:, :k], scales, group_size)


def gather_columns(x: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    return torch.where(order >= 0, x[..., order.long()], 0).float()


def quantize_rows(x: torch.Tensor, fixed_scale: float | None) -> torch.Tensor:
    """Returns x quantized to int8 and dequantized again. W8A8 is linear() of the result."""
    x = x.float()
    scales = x.abs().amax(-1, keepdim=True) / 127
    if fixed_scale:
        scales = torch.full_like(scales, fixed_scale)
    return (x * (1 / scales)).nan_to_num().round().clamp(-128, 127) * scales


def add_lora(
    y: torch.Tensor,
    x: torch.Tensor,
    a: torch.Tensor | None,
    b: torch.Tensor,
    lora_indices: torch.Tensor,
) -> torch.Tensor:
    """Returns the sum, and leaves y unchanged."""
    inner = x.float()[..., None] if a is None else a[lora_indices].float() @ x.float()[..., None]
    return y.float() + (b[lora_indices].float() @ inner)[..., 0] * (lora_indices >= 0)[:, None]
