"""The machine-code check catches what it is there to catch."""

import subprocess
from dataclasses import replace

import pytest

from tools import isa, toolchain
from tools.build_kernels import spirv_compiler
from tools.entry import CSRC
from tools.machine_code import CompileError, compile_kernel
from vllm_arc.device.manifest import SHIPPED_KERNELS, Manifest

XE2 = Manifest.read(SHIPPED_KERNELS / "xe2")
SOURCE = """#include "xe/xe.hpp"
extern "C" XE_BUILTIN float __devicelib_missing(float);
struct Bad {{
  xe::Out<float> x;
  static constexpr int kLocalBytes = 0;
  XE_FN void run(xe::Local<xe::u8>) const {{ const int i = xe::thread_id(); {} }}
}};
XE_ENTRY(bad, Bad)
"""
TOO_MANY_VALUES = """float v[300];
XE_UNROLL for (int j = 0; j < 300; ++j) v[j] = x[i + 16 * j];
xe::global_barrier();
XE_UNROLL for (int j = 0; j < 300; ++j) x[i + 32 * j] = v[j];"""


def faults_of(body, directory, target="xe2", uses_tile=False):
    (directory / "bad.cpp").write_text(SOURCE.format(body))
    header = f'-DXE_TARGET_HEADER="xe/targets/{target}.hpp"'
    command = [*spirv_compiler(), f"-I{CSRC}", header, "bad.cpp", "-o", "bad.spv"]
    subprocess.run(command, cwd=directory, check=True)
    kernel = replace(
        XE2.kernels["positions"], name="bad", path=directory / "bad.spv", uses_tile=uses_tile
    )
    code = compile_kernel(toolchain.ocloc(), kernel, "bmg-g21", directory)
    return isa.faults(code, kernel, XE2, isa.CHIPS["bmg-g21"])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("x[i] += 1;", []),
        ("x[i] = double(x[i]) * 0.1;", ["uses fp64"]),
        ("x[i] = __devicelib_missing(x[i]);", ["unresolved imports: __devicelib_missing"]),
        (TOO_MANY_VALUES, ["spills"]),
        (
            "const int a = x[i], b = x[i + 16]; x[i] = a / b ^ xe::u32(a) % xe::u32(b);",
            ["mixes a signed and an unsigned division"],
        ),
    ],
    ids=["clean", "fp64", "import", "spill", "division"],
)
def test_faults(body, expected, tmp_path):
    found = faults_of(body, tmp_path)
    assert set(expected) <= set(found) and bool(found) == bool(expected)


def test_a_tile_kernel_needs_dpas(tmp_path):
    assert faults_of("x[i] += 1;", tmp_path, uses_tile=True) == ["no dpas"]


def test_a_compile_error_is_raised(tmp_path):
    with pytest.raises(CompileError):
        faults_of("x[i] += 1;", tmp_path, target="xehpg")


def test_dpasw_needs_eu_fusion():
    xehpg = Manifest.read(SHIPPED_KERNELS / "xehpg")
    kernel, chip = xehpg.kernels["prefill_bf16_128"], isa.CHIPS["acm-g10"]
    code = compile_kernel(toolchain.ocloc(), kernel, "acm-g10", isa.WORK)
    assert isa.faults(code, kernel, xehpg, chip) == []
    unfused = replace(code, disables_fusion=True)
    assert isa.faults(unfused, kernel, xehpg, chip) == ["dpasw without EU fusion"]


def test_width_and_local_memory(tmp_path):
    kernel = XE2.kernels["draw_token"]
    code = compile_kernel(toolchain.ocloc(), kernel, "bmg-g21", tmp_path)
    found = isa.faults(code, kernel, replace(XE2, subgroup_size=8), isa.Chip("xe2", 64))
    assert found == ["SIMD16, not 8", "too much local memory"]
