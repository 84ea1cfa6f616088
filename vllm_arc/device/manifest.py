"""Reads manifest.json, in which the build describes one target's kernels.

The manifest is how Python learns what tools/catalog.py and the C++ headers state. This module
imports neither torch nor vLLM, and reads nothing until it is asked to.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from vllm_arc import envs
from vllm_arc.device.errors import DeviceError

SHIPPED_KERNELS = Path(__file__).resolve().parents[1] / "_kernels"
_REBUILD = "In a checkout, run `make setup`; otherwise reinstall vllm-arc."


@dataclass(frozen=True)
class KernelInfo:
    """One built kernel instance. See `Instance` in tools/catalog.py."""

    name: str
    path: Path
    family: str  # its directory in csrc/
    constants: Mapping[str, int]  # those that it was compiled with
    large_registers: bool
    uses_tile: bool
    fields: list[tuple[str, str, int, str | None]]  # name, struct code, offset, torch dtype
    bytes: int  # of the struct that holds the fields
    op: str = ""
    variant: Mapping[str, str | int] = field(default_factory=dict)  # unique within the op
    row_family: str | None = None  # shared by instances of a GEMM that differ only in their rows
    alternative_to: str | None = None  # the default instance that the tuner may replace with this

    @property
    def gpu_options(self) -> list[str]:
        """The options for the Intel GPU compiler."""
        # Without the first, addresses past 4 GiB of a buffer wrap around silently.
        options = ["-ze-opt-greater-than-4GB-buffer-required"]
        return [*options, "-ze-opt-large-register-file"] if self.large_registers else options


@dataclass(frozen=True)
class Manifest:
    """The built kernels of one target. See `Target` in tools/targets.py."""

    target: str
    subgroup_size: int
    tile_columns: int
    skinny_rows: int  # the most rows for which a quantized GEMM runs on the GEMV kernels
    needs_xmx: bool
    kernels: Mapping[str, KernelInfo]  # by name, in the catalog's order
    tiled_rows: range = range(0)  # the rows for which the tiled GEMM runs instead

    @property
    def dequantized_rows(self) -> int:
        """The fewest rows for which a weight is dequantized for torch's library."""
        return max(self.skinny_rows + 1, self.tiled_rows.stop)

    @property
    def has_fallback(self) -> bool:
        """Whether the generic kernels can take over if these fail their self-test."""
        return self.target in ("xe2", "xehpg")

    def instances(self, op: str, **variant: str | int) -> list[KernelInfo]:
        """Returns the default instances of `op` with these values, whatever their other keys."""
        return [
            kernel
            for kernel in self.kernels.values()
            if kernel.op == op and variant.items() <= kernel.variant.items()
            if not kernel.alternative_to
        ]

    def alternatives(self, name: str) -> list[str]:
        """Returns the names of the other tilings of a default instance."""
        return [kernel.name for kernel in self.kernels.values() if kernel.alternative_to == name]

    @classmethod
    def read(cls, directory: Path) -> "Manifest":
        """Reads the manifest in one target's directory. Raises DeviceError if there is none."""
        data = _read_json(directory)
        del data["facts"]  # see catalog_facts()
        suffix = data.pop("suffix")
        kernels = {
            name: KernelInfo(name, directory / f"{name}{suffix}", **entry)
            for name, entry in data.pop("kernels").items()
        }
        data["tiled_rows"] = range(*data["tiled_rows"])
        return cls(**data, kernels=kernels)


class WeightFormatFacts(TypedDict):
    """See `FormatRow` in tools/catalog.py."""

    bits: int
    group_sizes: Sequence[int]  # ascending
    scale_dtype: str | None  # torch's name; None for the activations' dtype
    integer: bool
    kernels: str  # the format that its kernels are named after
    coding: str | None  # how a block format stores its scales


class KVCodingFacts(TypedDict):
    """How a quantized KV cache stores one head's key or value."""

    code: int  # the kernels' argument that selects it
    bits: int  # per value
    scale_bytes: int  # per vector


@dataclass(frozen=True)
class CatalogFacts:
    """The sizes and formats that all targets share. tools/facts.py says where each is stated."""

    weight_formats: Mapping[str, WeightFormatFacts]
    k_tile_size: int  # weights along K that are packed, and loaded, together
    activations: Mapping[str, int]  # the kernels' `activation` argument, by name
    no_activation: int  # that argument for a GEMM without one
    head_sizes: Sequence[int]  # that have attention kernels, ascending
    packed_head_sizes: Sequence[int]  # the same, over a quantized KV cache
    narrow_sizes: Sequence[int]  # the largest keys and values of the narrow prefill kernel
    mla_head_size: int
    kv_codings: Mapping[str, KVCodingFacts]
    kv_strip: int  # a quantized KV cache stores a head in strips of this many dimensions
    shortest_split: int  # split-KV decode aims for no fewer keys than this in a split
    longest_split: int  # and for no more than this
    router_sizes: Sequence[int]  # the most experts of each routing kernel, ascending
    gdn_head_size: int  # the largest key or value of a gated delta net
    gdn_chunk_size: int  # tokens
    gdn_conv_width: int
    gdn_step_tokens: list[int]  # the most tokens of a sequence that each step kernel takes
    # The kernels' `scale_coding` argument, by name.
    scale_codings: Mapping[str, int] = field(default_factory=dict)
    mamba_steps: Sequence[Sequence[int]] = ()  # each step kernel's most tokens and largest state


def _no_kernels(directory: Path) -> DeviceError:
    return DeviceError(f"There are no built kernels in {directory}. {_REBUILD}")


def _read_json(directory: Path) -> dict[str, Any]:
    try:
        data = json.loads((directory / "manifest.json").read_text())
    except FileNotFoundError:
        raise _no_kernels(directory) from None
    if "facts" not in data:
        raise DeviceError(f"The kernels in {directory} are of another version. {_REBUILD}")
    return data


@functools.cache
def catalog_facts() -> CatalogFacts:
    """Returns the facts that all targets share, without starting a device.

    Every manifest has them, so the first readable one serves: a shipped one, or else one in
    VLLM_ARC_KERNEL_DIR. Raises DeviceError if there is none.
    """
    problem = _no_kernels(SHIPPED_KERNELS)
    for root in filter(None, (SHIPPED_KERNELS, envs.kernel_directory())):
        for path in sorted(root.glob("*/manifest.json")):
            try:
                return CatalogFacts(**_read_json(path.parent)["facts"])
            except (DeviceError, OSError, ValueError, TypeError):
                # The damage may be to a target that this card does not use.
                problem = DeviceError(f"{path} is damaged or of another version. {_REBUILD}")
    raise problem
