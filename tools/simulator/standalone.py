"""Kernels that are not in the catalog: probes of the interpreter and of the cycle model."""

import struct
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tools.build_kernels import spirv_compiler
from tools.entry import CSRC
from tools.simulator.binary import Binary, memory_of
from tools.simulator.cards import SimulatedCard
from vllm_arc.device.manifest import KernelInfo


def compile_source(
    name: str,
    source: str,
    card: SimulatedCard,
    work: Path,
    flags: Sequence[str] = (),
    large_registers: bool = False,
) -> Binary:
    """Compiles the kernel `name` for `card`, from `source`, which may include csrc/'s headers."""
    work.mkdir(parents=True, exist_ok=True)
    code, module = work / f"{name}.cpp", work / f"{name}.spv"
    code.write_text(source)
    target = f'-DXE_TARGET_HEADER="xe/targets/{card.card.target}.hpp"'
    subprocess.run([*spirv_compiler(), f"-I{CSRC}", target, *flags, code, "-o", module], check=True)
    info = KernelInfo(name, module, "", {}, large_registers, False, [], 0)
    return Binary.compile(info, card, work)


def launch(binary: Binary, groups: int, work_items: int, **fields: torch.Tensor | int) -> Any:
    """Describes a launch of a kernel whose struct has the pointers, and then the i32 values."""
    tensors = {name: value for name, value in fields.items() if isinstance(value, torch.Tensor)}
    numbers = [value for name, value in fields.items() if name not in tensors]
    addresses = [tensor.data_ptr() for tensor in tensors.values()]
    packed = struct.pack(f"{len(addresses)}Q{len(numbers)}i", *addresses, *numbers)
    return binary.launch(
        (groups, 1, 1), work_items, packed, map(memory_of, tensors, tensors.values())
    )
