"""References for linear layers, the weight formats and LoRA."""

from collections.abc import Callable

import torch
from torch.nn import functional

from vllm_arc.ops.weight_formats import INT4, QuantizedWeight


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return functional.linear(x.float(), weight.float(), None if bias is None else bias.float())


def _e2m1(codes: torch.Tensor) -> torch.Tensor:
    magnitudes = codes.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32)
    return torch.cat([magnitudes, -magnitudes])[codes.long()]


# For each format that is not an integer one: the float32 values of its codes, before scaling.
_CODE_VALUES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "fp8": lambda codes: codes.view(torch.float8_e4m3fn).float(),
    "mxfp4": _e2m1,
}


def dequantize(weight: QuantizedWeight) -> torch.Tensor:
    """Returns the weight [n, k] in float32."""

    def per_weight(per_group: torch.Tensor) -> torch.Tensor:
        return per_group.float().repeat_interleave(weight.group_size, 1)[:, : weight.codes.shape[1]]

    codes, scales = weight.codes, per_weight(weight.scales)
    if weight.format.scale_dtype == torch.uint8:  # E8M0
        scales = 2 ** (scales - 127)
    if not weight.format.is_integer:
        return _CODE_VALUES[weight.format.name](codes) * scales
    zeros = weight.format.zero_code if weight.zeros is None else per_weight(weight.zeros)
    return (codes.float() - zeros) * scales


def round_to_int4(weight: torch.Tensor, group_size: int) -> QuantizedWeight:
    """Quantizes by round-to-nearest, the baseline that sym_int4() improves on. The value of the
    largest magnitude in each group becomes -8."""
    n, k = weight.shape
    values = functional.pad(weight.float(), (0, -k % group_size)).view(n, -1, group_size)
    low, high = values.amin(-1), values.amax(-1)
    scales = (torch.where(high > -low, high, low) / -8).to(weight.dtype)
    codes = (values / scales[..., None]).nan_to_num().round().clamp(-8, 7) + 8
    return QuantizedWeight(INT4, codes.byte().view(n, -1)[:, :k], scales, group_size)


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
