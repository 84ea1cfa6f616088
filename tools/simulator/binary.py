"""A compiled kernel, and the driver's part in launching it. The binary's .ze_info section says what
the payload holds; intel-graphics-compiler specifies it in IGC/ZEBinWriter/zebin/spec/zeinfo.md."""

import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from tools import isa, toolchain
from tools.machine_code import CompileError, disassemble
from tools.simulator import Fault, assembly, native
from tools.simulator.cards import SimulatedCard
from vllm_arc.device.manifest import KernelInfo

_MAX_WORK_ITEMS = 1024
_PAYLOAD_MULTIPLE = 32
Grid = tuple[int, int, int]


def memory_of(name: str, tensor: torch.Tensor) -> Any:
    """Returns the memory that a kernel may touch: the tensor's first element to its last.

    The rest of the tensor's storage is out of bounds.
    """
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return native.Tensor(name=name, begin=tensor.data_ptr(), end=tensor.data_ptr() + size)


class Binary:
    """One kernel's machine code for one card, ready for the interpreter."""

    def __init__(self, name: str, listing: Path, symbol: str, card: SimulatedCard) -> None:
        """`listing` is the kernel's assembly, among the other sections that ocloc dumped."""
        self.name, self.listing, self.card = name, listing, card
        described = yaml.load(listing.with_name(".ze_info").read_text(), yaml.CSafeLoader)
        (self._info,) = (kernel for kernel in described["kernels"] if kernel["name"] == symbol)
        environment = self._info["execution_env"]
        self.simd: int = environment["simd_size"]
        self.local_bytes: int = environment.get("slm_size", 0)
        self.uses_barrier = "barrier_count" in environment
        # Whether the card runs this kernel's threads in pairs, which only Alchemist does.
        self.fused = card.card.target == "xehpg" and "require_disable_eufusion" not in environment
        self.threads_per_core: int = environment["eu_thread_count"] * card.engines_per_core
        self.instructions = assembly.parse(listing, name)
        sizes = self.simd, card.register_bytes, environment["grf_count"]
        self.program = native.Program(name, str(listing), *sizes, self.instructions)
        constants = listing.with_name(".data.const")
        self._constants = torch.from_numpy(
            np.fromfile(constants, np.uint8) if constants.exists() else np.empty(0, np.uint8)
        ).clone()

    @classmethod
    def compile(cls, kernel: KernelInfo, card: SimulatedCard, work: Path = isa.WORK) -> "Binary":
        directory = disassemble(toolchain.ocloc(), kernel, card.chip, work)
        symbol = f"__sycl_kernel_{kernel.name}"
        if not (listing := directory / f".text.{symbol}.asm").exists():
            raise CompileError(f"{kernel.path} holds no kernel {kernel.name}")
        return cls(kernel.name, listing, symbol, card)

    def _shared_payload(self, grid: Grid, work_items: int, arguments: bytes) -> bytearray:
        """Returns the cross-thread payload: the kernel's arguments and the implicit ones."""
        implicit = {
            "local_size": struct.pack("3i", work_items, 1, 1),
            "group_count": struct.pack("3i", *grid),
            "global_size": struct.pack("3i", grid[0] * work_items, *grid[1:]),
            "const_base": struct.pack("Q", self._constants.data_ptr()),
        }
        fields = self._info["payload_arguments"]
        end = max(field["offset"] + field["size"] for field in fields)
        payload = bytearray(end + -end % _PAYLOAD_MULTIPLE)
        for field in fields:
            kind, offset, size = field["arg_type"], field["offset"], field["size"]
            if kind == "arg_byvalue" and field["arg_index"] == 0:
                value = arguments[field.get("source_offset", 0) :]
            elif field.get("addrmode") == "slm":  # local memory of no size, after the kernel's own
                value = struct.pack("Q", self.local_bytes)
            elif (value := implicit.get(kind, b"")) == b"":
                raise Fault(f"{self.name} needs {kind} in its payload, which is unknown.")
            struct.pack_into(f"{size}s", payload, offset, value)
        return payload

    def _local_ids(self, threads: int) -> bytes:
        """Returns the per-thread payloads, which hold each lane's local id in x as a 16-bit word.

        The ids in y and z follow if the kernel asks for them, and are zero.
        """
        size = sum(field["size"] for field in self._info.get("per_thread_payload_arguments", ()))
        ids = np.zeros((threads, size // 2), np.uint16)
        if size:
            ids[:, : self.simd] = np.arange(threads * self.simd).reshape(threads, self.simd)
        return ids.tobytes()

    def launch(self, grid: Grid, work_items: int, arguments: bytes, tensors: Iterable[Any]) -> Any:
        """Describes a launch, for native.run() or native.trace().

        `arguments` is the bytes of the kernel's one argument, a struct. `tensors` is the memory
        that it may touch.
        """
        max_items = min(self.threads_per_core * self.simd, _MAX_WORK_ITEMS)
        if not 0 < work_items <= max_items or work_items % self.simd:
            raise Fault(
                f"{self.name} is launched with work-groups of {work_items}, but takes multiples of "
                f"{self.simd} up to {max_items} on {self.card.chip}."
            )
        threads = work_items // self.simd
        return native.Launch(
            grid=grid,
            threads=threads,
            fused=self.fused and threads > 1,  # a work-group of one thread has no pair
            local_bytes=self.local_bytes,
            payload=list(
                self._shared_payload(grid, work_items, arguments) + self._local_ids(threads)
            ),
            inline_bytes=self._info["execution_env"].get("inline_data_payload_size", 0),
            tensors=[*tensors, memory_of("constants", self._constants)],
        )
