"""Checks the machine code of the shipped kernels for each Arc generation: python -m tools.isa"""

import argparse
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tools import toolchain
from tools.machine_code import CompileError, MachineCode, compile_kernel
from vllm_arc.device.manifest import SHIPPED_KERNELS, KernelInfo, Manifest

WORK = Path(__file__).resolve().parents[1] / "build" / "isa"
MAX_ALU_PER_WEIGHT = 3


@dataclass(frozen=True)
class Chip:
    target: str
    local_limit: int  # bytes of SLM per work-group


CHIPS = {
    "acm-g10": Chip("xehpg", 64 << 10),
    "bmg-g21": Chip("xe2", 128 << 10),
    "bmg-g31": Chip("xe2", 128 << 10),
    "lnl-m": Chip("xe2", 128 << 10),
    "mtl-h": Chip("generic", 64 << 10),
}

_GEMM_FAMILIES = ("gemm", "moe")  # their XMX kernels loop over packed weights
_NOT_ALU = ("send", "dpas", "sync", "nop", "jmpi", "goto", "join", "while")
_LOAD = re.compile(r"load(_block2d)?\.ugm\.d(\d+)(?:u32)?(?:x(\d+))?(t)?")


def gemv_loop(code: MachineCode, kernel: KernelInfo, subgroup_size: int) -> tuple[float, float]:
    """Returns two figures of the loop over K: its ALU cost, and how widely it loads weights.

    The first is ALU instructions per weight per lane. The second is the share of the weights' bytes
    that block loads, or loads of 16 bytes per lane, can account for.
    """
    loop = min(
        (loop for loop in code.loops if any(i.opcode.startswith("dpas") for i in loop)), key=len
    )
    # For each tile of N, a pass takes one K tile, or one stage of the tiled GEMM.
    weights = kernel.constants.get("depth", 128) * kernel.constants["tiles"]
    wide_bytes = 0
    for instruction in loop:
        if (load := _LOAD.search(instruction.text)) and not load[1]:
            size = int(load[2]) // 8 * int(load[3] or 1)
            size *= 1 if load[4] else subgroup_size
            # The slices of codes with an odd width come in block loads of one or two words a lane.
            is_slice = load[4] and kernel.constants["bits"] in (3, 5, 6)
            wide_bytes += size if size >= (4 if is_slice else 16) * subgroup_size else 0
    alu = sum(not i.opcode.startswith(_NOT_ALU) for i in loop)
    return alu / weights, wide_bytes / (weights * subgroup_size * kernel.constants["bits"] / 8)


def _attention_faults(code: MachineCode, kernel: KernelInfo, chip: Chip) -> list[str]:
    c = kernel.constants
    qk = c["tiles"] * c["slice"] // 16 * c["keys"] // 8
    both = qk + qk * c.get("value_head", c["head"]) // c["head"]
    found = []
    if code.dpas < both:
        found.append(f"{code.dpas} dpas, but QK and PV take {both}")
    block_loads = any("load_block2d" in i.text for i in code.instructions)
    if chip.target == "xe2" and not (block_loads or c["packed"]):
        found.append("no 2D block loads")
    return found


def faults(code: MachineCode, kernel: KernelInfo, manifest: Manifest, chip: Chip) -> list[str]:
    """Returns a message for each rule that the kernel's machine code breaks on `chip`."""
    on_xmx = kernel.uses_tile and manifest.needs_xmx
    pools = any(i.opcode.startswith("dpasw") for i in code.instructions)
    checks = [
        (code.simd != manifest.subgroup_size, f"SIMD{code.simd}, not {manifest.subgroup_size}"),
        (code.spilled_bytes > 0, "spills"),
        (code.uses_fp64, "uses fp64"),
        (code.mixes_divisions, "mixes a signed and an unsigned division"),
        (code.local_bytes > chip.local_limit, "too much local memory"),
        (bool(code.imports), f"unresolved imports: {', '.join(code.imports)}"),
        (on_xmx and code.dpas == 0, "no dpas"),
        (pools and code.disables_fusion, "dpasw without EU fusion"),
    ]
    found = [message for failed, message in checks if failed]
    if on_xmx and code.dpas and kernel.family == "attention":
        found += _attention_faults(code, kernel, chip)
    elif on_xmx and code.dpas and kernel.family in _GEMM_FAMILIES:
        alu, wide = gemv_loop(code, kernel, manifest.subgroup_size)
        if alu > MAX_ALU_PER_WEIGHT and re.fullmatch(r"gemv_int4_.*_1", kernel.name):
            found.append(f"{alu:.2f} ALU instructions per weight")
        if wide < 1:
            found.append("weights are not fetched in wide loads")
    return found


def _check(ocloc: Path, device: str, manifest: Manifest, kernel: KernelInfo) -> tuple[str, bool]:
    """Compiles one kernel, and returns its line of the table and whether it is clean."""
    label = f"{device:8} {kernel.name:30}"
    try:
        code = compile_kernel(ocloc, kernel, device, WORK)
    except CompileError as error:
        return f"{label} FAILED to compile:\n{error}", False
    found = faults(code, kernel, manifest, CHIPS[device])
    alu = ""
    if code.dpas and kernel.family in _GEMM_FAMILIES:
        alu = f"{gemv_loop(code, kernel, manifest.subgroup_size)[0]:.2f}"
    figures = (code.simd, code.registers, code.spilled_bytes, code.local_bytes, code.dpas, alu)
    verdict = f"  FAILED: {'; '.join(found)}" if found else ""
    return label + "".join(f"{figure:>10}" for figure in figures) + verdict, not found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", nargs="+", choices=CHIPS, default=list(CHIPS))
    parser.add_argument("--kernels", default="", help="only names that match this pattern")
    arguments = parser.parse_args()
    ocloc = toolchain.ocloc()
    jobs = []
    for device in arguments.devices:
        manifest = Manifest.read(SHIPPED_KERNELS / CHIPS[device].target)
        kernels = [k for k in manifest.kernels.values() if re.search(arguments.kernels, k.name)]
        jobs += [(ocloc, device, manifest, kernel) for kernel in kernels]
    if not jobs:
        raise SystemExit(f"No kernel matches {arguments.kernels!r}.")

    columns = ("SIMD", "registers", "spills", "local", "dpas", "ALU/wt")
    print(f"{'device':8} {'kernel':30}" + "".join(f"{column:>10}" for column in columns))
    failed = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for row, passed in pool.map(lambda job: _check(*job), jobs):
            print(row, flush=True)
            failed += not passed
    print(f"{len(jobs) - failed} kernels are clean, {failed} are not")
    raise SystemExit(1 if failed else 0)


if __name__ == "__main__":
    main()
