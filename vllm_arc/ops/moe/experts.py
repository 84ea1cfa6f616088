"""Packs a layer's experts for the device.

All the weights of one expert form one record of bytes, so that it can be found by one address and
moved by one copy.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_arc.device import current_device
from vllm_arc.device.manifest import catalog_facts
from vllm_arc.ops import packed_gemm, quantized_linear
from vllm_arc.ops.activation import ACTIVATIONS as PLAIN_ACTIVATIONS
from vllm_arc.ops.activation import RELU_SQUARED, gated_activation_of_halves, relu_squared
from vllm_arc.ops.kernel_lookup import instance_name, row_family
from vllm_arc.ops.moe.offload import OffloadedExperts
from vllm_arc.ops.weight_formats import QuantizedWeight

ACTIVATIONS = (*catalog_facts().activations, RELU_SQUARED)


@dataclass(frozen=True)
class Matrix:
    """One expert's gate, up or down projection, packed."""

    label: str
    family: str  # the kernels' row_family in the manifest
    n: int
    k: int
    words: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    zero_code: int = 0
    tiled_family: str = ""  # that of the grouped GEMM
    scale_coding: int = 0


def pack(weight: Tensor | QuantizedWeight, dtype: torch.dtype) -> Matrix:
    """Packs one projection [n, k] of one expert, for activations of `dtype`."""
    if isinstance(weight, QuantizedWeight):
        packed, weight_format = quantized_linear.pack(weight, dtype), weight.format
        family = row_family("experts", dtype, format=weight_format.kernels, group=packed.group_size)
        return Matrix(
            weight_format.name,
            family,
            packed.n,
            packed.k,
            packed.words,
            packed.scales,
            packed.zeros,
            weight_format.zero_code,
            packed.tiled_family,
            weight_format.scale_coding,
        )
    plain = packed_gemm.padded(weight.to(dtype), 0)
    words = packed_gemm.empty_words(plain, 16)
    packed_gemm.launch_per_k_tile(
        instance_name("pack", bits=16), words, pairs=plain.view(torch.int32)
    )
    family = row_family("experts", dtype, format="plain")
    tiled = row_family("tiled", dtype, format="plain")
    return Matrix("16-bit", family, weight.shape[0], weight.shape[1], words, tiled_family=tiled)


@dataclass(frozen=True)
class Projection:
    """The gate and up projections of all experts, or their down projections."""

    family: str
    n: int  # outputs of the gate alone, for gate_up
    k: int
    layout: dict[str, int]  # the kernel's arguments that say where its parts are in a record
    bias: Tensor | None  # [experts, halves * n]
    tiled_family: str = ""  # that of the grouped GEMM


@dataclass(frozen=True)
class Experts:
    """All experts of one layer, ready for expert_mlp()."""

    label: str
    count: int
    record_bytes: int
    records: Tensor | OffloadedExperts  # uint8 [count, record_bytes]
    gate_up: Projection  # the up projection alone, if the experts are ungated
    down: Projection
    activation: str
    up: Projection | None = None  # if it has another format; `gate_up` is then the gate alone

    @property
    def ungated(self) -> bool:
        return self.activation == RELU_SQUARED

    def is_gated(self, projection: Projection) -> bool:
        """Returns whether the projection's launch computes a gate, an up and their activation."""
        return projection is self.gate_up and not (self.up or self.ungated)

    @cached_property
    def apart(self) -> "Experts":
        """The same records, with a launch of its own for each of the gate and up projections."""
        if not self.is_gated(both := self.gate_up):
            return self
        # A record has the gate's words and then the up projection's, and likewise their scales.
        starts = {name: at for name, at in both.layout.items() if "offset" in name and at >= 0}
        ends = [*list(starts.values())[1:], self.down.layout["words_offset"]]
        middles = {name: (starts[name] + end) // 2 for name, end in zip(starts, ends, strict=True)}
        biases = (
            [None] * 2 if both.bias is None else [b.contiguous() for b in both.bias.chunk(2, 1)]
        )
        up = replace(both, layout=both.layout | middles, bias=biases[1])
        return replace(self, gate_up=replace(both, bias=biases[0]), up=up)

    @property
    def inner(self) -> list[Projection]:
        """The launches that come before the activation."""
        return [self.gate_up, *filter(None, [self.up])]

    def activate(self, halves: Tensor) -> Tensor:
        """Maps the results [len(inner), rows, n] of launches without an activation to [rows, n]."""
        if self.ungated:
            return relu_squared(halves[0], in_place=True)
        return gated_activation_of_halves(halves, self.activation)

    def locate(self, topk_ids: Tensor) -> tuple[dict[str, Tensor], Tensor | None]:
        """Returns the kernels' argument that finds these experts, and memory that the caller must
        hold until it has launched them: that of offloaded experts which found no resident slot."""
        if isinstance(self.records, OffloadedExperts):
            addresses, spare = self.records.fetch(topk_ids)
            return {"addresses": addresses}, spare
        return {"records": self.records}, None

    def kernel_names(self) -> list[str]:
        projections = filter(None, (self.gate_up, self.up, self.down))
        families = dict.fromkeys(
            family for one in projections for family in (one.family, one.tiled_family)
        )
        return [name for family in families for name in current_device().row_variants(family)]


def _parts(halves: Sequence[Matrix], with_zeros: bool) -> dict[str, list[Tensor]]:
    parts = {"words": [half.words for half in halves]}
    parts["scales"] = [half.scales for half in halves if half.scales is not None]
    # pack() leaves out zero points that all equal zero_code, as only some experts' may.
    parts["zeros"] = [
        torch.full_like(scales, half.zero_code, dtype=torch.uint8)
        if half.zeros is None
        else half.zeros
        for half, scales in zip(halves, parts["scales"], strict=False)
        if with_zeros
    ]
    return parts


def _round_up(width: int) -> int:
    """Pads a width to the 32 values that the GEMMs read at a time. Padded outputs are zero."""
    return width + -width % 32


def assemble(
    matrices: Sequence[Sequence[Matrix]],
    activation: str,
    biases: Sequence[Tensor] | None = None,
    resident: int | None = None,
) -> Experts:
    """Joins each expert's gate, up and down matrices, and the three biases [experts, n]. With
    RELU_SQUARED there is no gate, and so there are two of each.

    With `resident`, the experts are kept in host memory, and only that many have room on the
    device.
    """
    halves = 1 if activation == RELU_SQUARED else 2
    gate, up, down = matrices[0][0], matrices[0][-2], matrices[0][-1]
    kinds = {tuple((m.label, m.family, m.n, m.k) for m in expert) for expert in matrices}
    sizes = *[(gate.n, gate.k)] * halves, (gate.k, gate.n)
    if len(kinds) > 1 or tuple((m.n, m.k) for m in matrices[0]) != sizes:
        raise ValueError("its experts, or their gate and up projections, differ in format or size")
    apart = (gate.label, gate.family) != (up.label, up.family)
    if apart and activation not in PLAIN_ACTIVATIONS:
        raise ValueError(f"with {activation}, its gate and up projections cannot differ in format")
    if gate.k % 32 or activation not in ACTIVATIONS:
        raise ValueError(
            f"experts need a hidden size that is a multiple of 32 and one of {ACTIVATIONS}, "
            f"not {gate.k} and {activation!r}"
        )
    pieces: list[list[Tensor]] = [[] for _ in matrices]
    projections, offset = [], 0
    for which in (slice(0, halves - apart), slice(halves, None), *[slice(1, 2)] * apart):
        with_zeros = any(m.zeros is not None for expert in matrices for m in expert[which])
        parts = [_parts(expert[which], with_zeros) for expert in matrices]
        first = matrices[0][which][0]
        layout = {"half_tiles": len(first.words), "scale_coding": first.scale_coding}
        for name, tensors in parts[0].items():
            layout[f"{name}_offset"] = offset if tensors else -1
            offset += sum(tensor.nbytes for tensor in tensors)  # each a multiple of 64
        for own, named in zip(pieces, parts, strict=True):
            own += (t.view(torch.uint8).flatten() for tensors in named.values() for t in tensors)
        n = _round_up(first.n)
        bias = (
            torch.cat([pad(b, (0, n - first.n)) for b in biases[which]], dim=1) if biases else None
        )
        projections.append(
            Projection(first.family, n, _round_up(first.k), layout, bias, first.tiled_family)
        )

    records: Tensor | OffloadedExperts
    if resident is None:
        records = gate.words.new_empty((len(matrices), offset), dtype=torch.uint8)
        for record, own in zip(records, pieces, strict=True):
            torch.cat(own, out=record)
    else:
        records = OffloadedExperts(map(torch.cat, pieces), len(matrices), offset, resident)
    label = " + ".join(dict.fromkeys((gate.label, up.label, down.label)))
    return Experts(
        label,
        len(matrices),
        offset,
        records,
        projections[0],
        projections[1],
        activation,
        *projections[2:],
    )
