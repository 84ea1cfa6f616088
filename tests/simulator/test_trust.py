"""The interpreter is right about code that does not share our reading of DPAS, and is not lenient
about code that misreads it."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from tests.kernels.test_quantized_linear import check_gemm
from tests.support import devices
from tests.support.marks import cases, slow
from tests.support.memory import GuardedMemory
from tools.build_kernels import spirv_compiler
from tools.catalog import instances
from tools.entry import CSRC, render
from tools.simulator import native, standalone
from tools.simulator.binary import Binary
from tools.simulator.device import SimulatedDevice
from tools.targets import TARGETS
from vllm_arc.device.manifest import SHIPPED_KERNELS
from vllm_arc.selftest import checks

JOINT_MATRIX = Path(__file__).with_name("joint_matrix.cpp").read_text()
EXTENSIONS = "-spirv-ext=+SPV_KHR_cooperative_matrix,+SPV_INTEL_joint_matrix"
TYPES = {
    torch.bfloat16: ("bfloat16", "float"),
    torch.float16: ("sycl::half", "float"),
    torch.int8: ("int8_t", "int"),
}


@pytest.mark.parametrize("card", cases(devices.SIMULATED, slow_ones=devices.SIMULATED[1:]))
@pytest.mark.parametrize("everything", [False, slow(True)])
def test_the_generic_kernels(card, everything):
    """They use no XMX, and the SYCL CPU device runs the same modules."""
    some = checks.checks((torch.bfloat16,), 64, experts=True, hybrid=True, mamba=True)
    some = [c for c in some if c.quick or c.family in ("probes", "staging")]
    chosen = checks.checks() if everything else some
    with devices.using(f"{card}-generic") as device:
        assert [result for result in map(checks.run, chosen) if result.problem] == []
    families = {kernel.name: kernel.family for kernel in device.manifest.kernels.values()}
    assert {families[name] for name in device.executed} == set(families.values())


def joint_matrix(device, dtype, layout, work):
    value, total = TYPES[dtype]
    defined = {
        "VALUE": value,
        "SUM": total,
        "B_LAYOUT": layout,
        "LANES": device.manifest.subgroup_size,
    }
    flags = ["-Xspirv-translator", EXTENSIONS, *(f"-D{k}={v}" for k, v in defined.items())]
    return standalone.compile_source("product", JOINT_MATRIX, device.simulated, work, flags)


def is_right(binary, dtype, layout):
    """Small integers, so that every sum is exact in any order."""
    rows, n, k = 16, 64, 128
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-9, 9, shape, generator=generator) for shape in ((rows, k), (k, n)))
    packed = 1 if layout == "row_major" else 4 // dtype.itemsize
    stored = b.view(-1, packed, n).transpose(1, 2).contiguous()
    c = torch.zeros(rows, n, dtype=torch.float32 if dtype.is_floating_point else torch.int32)
    tensors, groups = (
        {"c": c, "a": a.to(dtype), "b": stored.to(dtype)},
        rows // 8 * n // binary.simd,
    )
    launch = standalone.launch(binary, groups, binary.simd, **tensors, n=n, k=k)
    native.run(binary.program, launch, range(groups))
    return torch.equal(c, (a @ b).to(c.dtype))


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        (torch.bfloat16, "row_major"),
        slow(torch.float16, "ext_intel_packed"),
        (torch.int8, "ext_intel_packed"),
    ],
    ids=str,
)
def test_a_joint_matrix_gemm(dtype, layout, simulated, tmp_path):
    binary = joint_matrix(simulated, dtype, layout, tmp_path)
    assert is_right(binary, dtype, layout)

    # The same code with A and B exchanged in each dpas.
    operand = r"(r\d+)(?:\.0)?(:\w+)"
    exchanged, count = re.subn(
        rf"(dpas\S* \S+ +\S+ +\S+ +){operand} +{operand}",
        r"\1\4\3 \2.0\5",
        binary.listing.read_text(),
    )
    assert count > 0
    binary.listing.write_text(exchanged)
    wrong = Binary("product", binary.listing, "__sycl_kernel_product", simulated.simulated)
    assert not is_right(wrong, dtype, layout)


@pytest.mark.parametrize(
    ("right", "swapped"),
    [
        ("vb[i] = b[i]", "vb[i] = b[i]"),
        ("vb[i] = b[i]", "vb[i] = b[i ^ 1]"),
        ("vb[i] = b[i]", "vb[i] = b[i] << 16 | b[i] >> 16"),
        ("va[i] = a[i]", "va[i] = a[i ^ 1]"),
    ],
    ids=["as shipped", "dwords of B", "halves of B", "rows of A"],
)
def test_a_swapped_operand_layout_fails_the_kernel_test(right, swapped, simulated, tmp_path):
    name, target = "gemv_int4_f16_g128_8", TARGETS[simulated.manifest.target]
    header = (CSRC / "xe" / "xmx_instructions.hpp").read_text()
    assert right in header
    (tmp_path / "swapped.hpp").write_text(header.replace(right, swapped))
    (instance,) = (one for one in instances(target) if one.name == name)
    (tmp_path / "kernel.cpp").write_text(render(instance).source)
    kernels = shutil.copytree(SHIPPED_KERNELS / target.name, tmp_path / target.name)
    headers = f'-DXE_TARGET_HEADER="{target.header}"', '-DXE_XMX_INSTRUCTIONS="swapped.hpp"'
    command = [*spirv_compiler(), f"-I{CSRC}", "-I.", *headers, "kernel.cpp"]
    subprocess.run([*command, "-o", kernels / f"{name}.spv"], cwd=tmp_path, check=True)

    device = SimulatedDevice(simulated.simulated.name, kernel_directory=tmp_path)
    torch.manual_seed(0)
    with device.in_use(), GuardedMemory():
        if right == swapped:
            check_gemm("int4-g128", 8, torch.float16)
        else:
            with pytest.raises(AssertionError, match="values differ"):
                check_gemm("int4-g128", 8, torch.float16)
    assert name in device.executed
