"""Compiles one kernel for one Intel GPU with ocloc, and reads facts off the result."""

import hashlib
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from vllm_arc.device.manifest import SHIPPED_KERNELS, KernelInfo

_SPIRV_DECORATE, _SPIRV_TYPE_FLOAT, _LINKAGE_ATTRIBUTES, _IMPORT = 71, 22, 41, 1
# OpSDiv with OpUMod, and OpUDiv with OpSRem.
_MIXED_DIVISIONS = ((135, 137), (134, 138))
# The imports that the GPU compiler resolves: built-in variables, and Alchemist's dpasw.
_SUPPLIED = re.compile(r"__spirv_BuiltIn|_Z\d+intel_sub_group_\w+_split_matrix_mad_k16")
_INSTRUCTION = re.compile(r"^(?:\([^)]*\))?\s+([a-z][\w.]*)")
_LABEL = re.compile(r"^(L\d+):")


class CompileError(RuntimeError):
    pass


@dataclass(frozen=True)
class Instruction:
    opcode: str
    text: str


@dataclass(frozen=True)
class MachineCode:
    """The resources and instructions of one kernel, as compiled for one chip."""

    simd: int
    registers: int
    spilled_bytes: int  # spills, and private arrays that did not stay in registers
    local_bytes: int
    uses_fp64: bool
    imports: list[str]
    instructions: list[Instruction]
    loops: list[list[Instruction]]
    mixes_divisions: bool = False
    disables_fusion: bool = False  # whether it turns off Alchemist's EU fusion

    @property
    def dpas(self) -> int:
        return sum(i.opcode.startswith("dpas") for i in self.instructions)


def _spirv_instructions(module: bytes) -> Iterator[tuple[int, memoryview]]:
    """Yields the opcode and the operands of each instruction of a SPIR-V module."""
    words, at = memoryview(module).cast("I"), 5
    while at < len(words):
        length = words[at] >> 16
        yield words[at] & 0xFFFF, words[at + 1 : at + length]
        at += length


def _inspect_spirv(module: bytes) -> tuple[bool, list[str]]:
    """Returns whether a module declares fp64, and its imports that nothing resolves."""
    fp64, imports = False, []
    for opcode, operands in _spirv_instructions(module):
        fp64 |= opcode == _SPIRV_TYPE_FLOAT and operands[1] == 64
        linkage = opcode == _SPIRV_DECORATE and operands[1] == _LINKAGE_ATTRIBUTES
        if linkage and operands[-1] == _IMPORT:
            imports.append(operands[2:-1].tobytes().rstrip(b"\0").decode())
    return fp64, [name for name in imports if not _SUPPLIED.match(name)]


def _mixes_divisions(module: bytes) -> bool:
    """Returns whether a module takes a quotient and a remainder that differ in signedness.

    Where both are of the same two values, ocloc 26.27 derives one from the other, which is wrong
    for a negative value.
    """
    inputs = defaultdict(set)
    for opcode, operands in _spirv_instructions(module):
        inputs[opcode].add(tuple(operands[2:4]))
    return any(inputs[quotient] & inputs[rest] for quotient, rest in _MIXED_DIVISIONS)


def _parse_assembly(text: str) -> tuple[list[Instruction], list[list[Instruction]]]:
    """Returns a listing's instructions, and the body of each loop that a backward branch closes."""
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    loops = []
    for line in text.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(instructions)
        elif (match := _INSTRUCTION.match(line)) and match[1] != "illegal":
            instructions.append(Instruction(match[1], line))
            earlier = [labels[name] for name in re.findall(r"\bL\d+\b", line) if name in labels]
            if earlier:
                loops.append(instructions[min(earlier) :])
    return instructions, loops


def _run(command: list[str | Path], directory: Path) -> None:
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    if result.returncode:
        raise CompileError((result.stdout + result.stderr).strip())


def disassemble(ocloc: Path, kernel: KernelInfo, device: str, work: Path) -> Path:
    """Compiles the kernel, and returns the directory under `work` with its binary's sections.

    The sections are reused, by other processes too, until the kernel, its options or ocloc change.
    """
    options = " ".join(kernel.gpu_options)
    settings = f"{options} {ocloc} {ocloc.stat().st_mtime}"
    module, target_name = kernel.path.read_bytes(), kernel.path.parent.name
    key = hashlib.sha256(module + settings.encode()).hexdigest()
    directory = work / device / target_name / kernel.name
    shipped = SHIPPED_KERNELS / target_name / kernel.path.name
    if shipped.exists() and shipped.read_bytes() != module:
        # Another process may be reading the sections of the shipped kernel of this name.
        directory = directory.with_name(f"{kernel.name}-{key[:12]}")
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        if not (directory / key).exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            source: list[str | Path] = ["-spirv_input", "-file", kernel.path, "-options", options]
            target = ["-device", device, "-output", "kernel", "-output_no_suffix"]
            _run([ocloc, "compile", *source, *target], directory)
            dump_sections(ocloc, directory / "kernel.bin", device)
            (directory / key).touch()
    return directory


def dump_sections(ocloc: Path, binary: Path, device: str) -> None:
    """Writes each section beside the binary, and the code as assembly."""
    _run([ocloc, "disasm", "-file", binary.name, "-device", device, "-dump", "."], binary.parent)


def compile_kernel(ocloc: Path, kernel: KernelInfo, device: str, work: Path) -> MachineCode:
    directory = disassemble(ocloc, kernel, device, work)

    # A module with constant data also lists a dummy kernel that carries its symbols.
    info = (directory / ".ze_info").read_text().split(f"__sycl_kernel_{kernel.name}\n")[1]
    info = info.split("\n  - name:")[0]

    def number(name: str) -> int:
        return max(map(int, re.findall(rf"\b{name}:\s+(\d+)", info)), default=0)

    assembly = (directory / f".text.__sycl_kernel_{kernel.name}.asm").read_text()
    instructions, loops = _parse_assembly(assembly)
    module = kernel.path.read_bytes()
    fp64, imports = _inspect_spirv(module)
    return MachineCode(
        simd=number("simd_size"),
        registers=number("grf_count"),
        spilled_bytes=number("spill_size") + number("private_size"),
        local_bytes=number("slm_size"),
        uses_fp64=fp64 or ":df" in assembly,
        imports=imports,
        instructions=instructions,
        loops=loops,
        mixes_divisions=_mixes_divisions(module),
        disables_fusion="require_disable_eufusion" in info,
    )
