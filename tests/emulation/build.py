"""Builds the XMX targets for the CPU device: python -m tests.emulation.build"""

from pathlib import Path

from tools.build_kernels import build, spirv_compiler
from tools.targets import XE2, XEHPG

HERE = Path(__file__).resolve().parent
OUTPUT = HERE.parents[1] / "build" / "emulation"

if __name__ == "__main__":
    swap = f'-DXE_XMX_INSTRUCTIONS="{HERE / "xmx_instructions.hpp"}"'
    work = OUTPUT.with_name("emulation-work")
    build([XE2, XEHPG], OUTPUT, work, [*spirv_compiler(), swap], emulated=True)
