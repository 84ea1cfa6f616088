"""The built kernels of one target, as its manifest.json lists them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_arc.device.errors import DeviceError

SHIPPED_KERNELS = Path(__file__).resolve().parents[1] / "_kernels"


@dataclass(frozen=True)
class KernelInfo:
    name: str
    path: Path
    family: str
    constants: Mapping[str, int]
    large_registers: bool
    uses_tile: bool
    fields: list[tuple[str, str, int, str | None]]  # name, struct code, offset, torch dtype
    bytes: int

    @property
    def gpu_options(self) -> list[str]:
        """Options for the Intel GPU compiler."""
        # Without the first, addresses past 4 GiB of a buffer wrap around silently.
        options = ["-ze-opt-greater-than-4GB-buffer-required"]
        return [*options, "-ze-opt-large-register-file"] if self.large_registers else options


@dataclass(frozen=True)
class Manifest:
    target: str
    subgroup_size: int
    tile_columns: int
    skinny_rows: int  # the most rows that quantized products keep on our own kernels
    needs_xmx: bool
    kernels: Mapping[str, KernelInfo]

    @property
    def has_fallback(self) -> bool:
        return self.target in ("xe2", "xehpg")

    @classmethod
    def read(cls, directory: Path) -> "Manifest":
        try:
            data = json.loads((directory / "manifest.json").read_text())
        except FileNotFoundError:
            raise DeviceError(
                f"There are no built kernels in {directory}. In a checkout, run `make setup`; "
                "otherwise reinstall vllm-arc."
            ) from None
        suffix = data.pop("suffix")
        kernels = {
            name: KernelInfo(name, directory / f"{name}{suffix}", **entry)
            for name, entry in data.pop("kernels").items()
        }
        return cls(**data, kernels=kernels)
