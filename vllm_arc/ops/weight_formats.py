"""The weight formats, and quantized weights in plain (unpacked) form.

Checkpoint readers and quantizers produce that form, and pack() and the references take it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from vllm_arc.device.manifest import catalog_facts
from vllm_arc.ops.launch_geometry import K_TILE_SIZE, ceil_div


class ScaleCoding(NamedTuple):
    """How a block format stores its scales. csrc/gemm/block_scales.hpp has the layouts."""

    name: str
    code: int  # the kernels' `scale_coding` argument
    words: int  # for each K tile of each output channel
    has_mins: bool
    block_scales: int  # the last dimension of `QuantizedWeight.block_scales`, or 0 for none


_SCALE_CODINGS = {
    name: ScaleCoding(name, catalog_facts().scale_codings[name], *sizes)
    for name, sizes in {
        "halves": (2, False, 0),
        "halves_and_mins": (4, True, 0),
        "bytes_and_mins": (3, True, 2),
        "offset_bytes": (2, False, 1),
        "signed_bytes": (3, False, 1),
        "float_bytes": (3, False, 1),
        "signed_six_bits": (2, False, 1),
    }.items()
}


@dataclass(frozen=True)
class WeightFormat:
    """One row of WEIGHT_FORMATS in tools/catalog.py."""

    name: str
    bits: int
    group_sizes: tuple[int, ...]  # that the kernels have, largest first
    zero_code: int  # the code of 0.0 when there is no zero point
    scale_dtype: torch.dtype | None  # None for the activations' dtype
    kernels: str = ""  # the `format` of its kernels in the manifest, which formats may share
    coding: ScaleCoding | None = None  # only block formats have one

    @property
    def is_integer(self) -> bool:
        """Whether a code stands for (code - zero point) * scale, rather than for a small float."""
        return self.zero_code != 0

    @property
    def scale_coding(self) -> int:
        """The kernels' argument of that name."""
        return self.coding.code if self.coding else 0

    @property
    def column_unit(self) -> int:
        """A weight can be cut along K at the multiples of this."""
        return K_TILE_SIZE if self.coding and self.coding.block_scales else self.group_sizes[-1]

    @property
    def stored_bits(self) -> float:
        """The bits on the device for each weight, in the largest groups and without zero points."""
        if self.coding:
            return self.bits + 32 * self.coding.words / K_TILE_SIZE
        return self.bits + 8 * (self.scale_dtype or torch.float16).itemsize / self.group_sizes[0]


WEIGHT_FORMATS = {
    name: WeightFormat(
        name,
        row["bits"],
        tuple(reversed(row["group_sizes"])),
        1 << (row["bits"] - 1) if row["integer"] else 0,
        getattr(torch, row["scale_dtype"]) if row["scale_dtype"] else None,
        row["kernels"],
        _SCALE_CODINGS[row["coding"]] if row["coding"] else None,
    )
    for name, row in catalog_facts().weight_formats.items()
}
INT4, INT8 = WEIGHT_FORMATS["int4"], WEIGHT_FORMATS["int8"]
FP8 = WEIGHT_FORMATS["fp8"]  # E4M3 * scale
MXFP4 = WEIGHT_FORMATS["mxfp4"]  # E2M1 * 2^(scale - 127)
NVFP4 = WEIGHT_FORMATS["nvfp4"]  # E2M1 * E4M3 * block scale


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight is its code's value times its group's scale, plus its group's minimum if it has one.

    With `block_scales`, the scale is first multiplied by the block's first number and the minimum
    by its second. In Q3_K, Q4_K and Q5_K they must be values of fp16.
    """

    format: WeightFormat
    codes: torch.Tensor  # uint8 [n, k], one code in each byte
    scales: torch.Tensor  # [n, groups]; the last group may be short
    group_size: int  # k for a scale per output channel
    zeros: torch.Tensor | None = None  # uint8 [n, groups]
    mins: torch.Tensor | None = None  # as the scales
    block_scales: torch.Tensor | None = None  # float32 [n, K tiles, 1 or 2]

    def __post_init__(self) -> None:
        n, k = self.codes.shape
        shape = (n, ceil_div(k, self.group_size))
        per_group = {"Scales": self.scales, "Zero points": self.zeros, "Minimums": self.mins}
        for name, tensor in per_group.items():
            if tensor is not None and tensor.shape != shape:
                raise ValueError(
                    f"{name} {list(tensor.shape)} do not fit a weight of [{n}, {k}] in groups of "
                    f"{self.group_size}."
                )
        coding = self.format.coding
        blocks = (
            coding and coding.block_scales and (n, ceil_div(k, K_TILE_SIZE), coding.block_scales)
        )
        has_mins = bool(coding and coding.has_mins)
        if (
            (self.mins is not None) != has_mins
            or getattr(self.block_scales, "shape", None) != (blocks or None)
            or (
                coding and (self.zeros is not None or self.group_size != self.format.group_sizes[0])
            )
        ):
            raise ValueError(
                f"A {self.format.name} weight of [{n}, {k}] needs groups of "
                f"{self.format.group_sizes[0]}, {'' if has_mins else 'no '}minimums, no zero "
                f"points, and {f'block scales of {list(blocks)}' if blocks else 'no block scales'}."
            )

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Its tensors by their fields' names. The first dimension of each runs over the outputs."""
        return {name: one for name, one in vars(self).items() if isinstance(one, torch.Tensor)}

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "QuantizedWeight":
        """Returns the weight that has `function` of each tensor."""
        mapped: dict[str, Any] = {name: function(one) for name, one in self.tensors.items()}
        return replace(self, **mapped)

    @property
    def kernel_group_size(self) -> int:
        """The largest group size with kernels that divides this weight's. pack() repeats the scales
        to match."""
        if self.scales.shape[1] == 1:
            return self.format.group_sizes[0]
        for size in self.format.group_sizes:
            if self.group_size % size == 0:
                return size
        raise ValueError(
            f"{self.format.name} weights in groups of {self.group_size} are not served. Groups "
            f"must be a multiple of {self.format.group_sizes[-1]}, or whole channels."
        )
