"""The weight formats, and quantized weights in plain (unpacked) form.

Checkpoint readers and quantizers produce that form, and pack() and the references take it.
"""

from dataclasses import dataclass

import torch

from vllm_arc.device.manifest import catalog_facts
from vllm_arc.ops.launch_geometry import ceil_div


@dataclass(frozen=True)
class WeightFormat:
    """One row of WEIGHT_FORMATS in tools/catalog.py."""

    name: str
    bits: int
    group_sizes: tuple[int, ...]  # that the kernels have, largest first
    zero_code: int  # the code of 0.0 when there is no zero point
    scale_dtype: torch.dtype | None  # None for the activations' dtype

    @property
    def is_integer(self) -> bool:
        """Whether a code stands for (code - zero point) * scale, rather than for a small float."""
        return self.zero_code != 0


WEIGHT_FORMATS = {
    name: WeightFormat(
        name,
        row["bits"],
        tuple(reversed(row["group_sizes"])),
        1 << (row["bits"] - 1) if row["integer"] else 0,
        getattr(torch, row["scale_dtype"]) if row["scale_dtype"] else None,
    )
    for name, row in catalog_facts().weight_formats.items()
}
INT4, INT8 = WEIGHT_FORMATS["int4"], WEIGHT_FORMATS["int8"]
FP8 = WEIGHT_FORMATS["fp8"]  # E4M3 * scale
MXFP4 = WEIGHT_FORMATS["mxfp4"]  # E2M1 * 2^(scale - 127)


@dataclass(frozen=True)
class QuantizedWeight:
    format: WeightFormat
    codes: torch.Tensor  # uint8 [n, k], one code in each byte
    scales: torch.Tensor  # [n, groups]; the last group may be short
    group_size: int  # k for a scale per output channel
    zeros: torch.Tensor | None = None  # uint8 [n, groups]

    def __post_init__(self) -> None:
        n, k = self.codes.shape
        shape = (n, ceil_div(k, self.group_size))
        for name, tensor in (("Scales", self.scales), ("Zero points", self.zeros)):
            if tensor is not None and tensor.shape != shape:
                raise ValueError(
                    f"{name} {list(tensor.shape)} do not fit a weight of [{n}, {k}] in groups of "
                    f"{self.group_size}."
                )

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
