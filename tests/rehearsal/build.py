"""Builds the kernels and the launcher for an NVIDIA GPU: python -m tests.rehearsal.build"""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

from tools.build_kernels import build
from tools.entry import CSRC
from tools.targets import (
    MLA_HEAD_SIZE,
    NARROW_GEMV,
    AttentionTiling,
    DecodeTiling,
    GemmTiling,
    GemvTiling,
    ScanTiling,
    Target,
)

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
OUTPUT = BUILD / "rehearsal"
LAUNCHER = OUTPUT / f"cuda_launcher{sysconfig.get_config_var('EXT_SUFFIX')}"

# The scales of small groups take registers, and with fewer of those nvcc delays half the loads.
_ROOMY_GEMV = tuple(GemvTiling(rows, 2, 16, per_core=16) for rows in (1, 8, 16))

# Within Hopper's 227 KB of shared memory. What the benchmarks use is tuned on an H100 and an H200.
CUDA = Target(
    name="cuda",
    header="target.cuh",
    subgroup_size=32,
    tile_columns=16,
    xmx=False,
    prefill={
        64: AttentionTiling(64, 64, teams=4, tiles=2, stages=2),
        96: AttentionTiling(96, 32, teams=4, tiles=2, stages=2),
        128: AttentionTiling(128, 64, teams=4, stages=2),
        192: AttentionTiling(192, 32, teams=8, stages=2),
        256: AttentionTiling(256, 32, teams=8, stages=2),
        512: AttentionTiling(128, 32, teams=2, stages=2),
        MLA_HEAD_SIZE: AttentionTiling(192, 32, teams=2, stages=2),
    },
    decode={
        64: DecodeTiling(2, 32, 64, resident=4, stages=2),
        96: DecodeTiling(2, 48, 32, resident=4, stages=3),
        128: DecodeTiling(2, 64, 64, resident=2, stages=3),
        192: DecodeTiling(3, 64, 32, resident=3, stages=2),
        256: DecodeTiling(2, 128, 32, resident=2, stages=3),
        512: DecodeTiling(4, 128, 16, resident=3, stages=2),
        MLA_HEAD_SIZE: DecodeTiling(3, 192, 16, resident=2, stages=2),
    },
    packed_prefill={
        64: AttentionTiling(64, 64, teams=8, ahead=True),
        128: AttentionTiling(128, 64, teams=8, ahead=True),
        256: AttentionTiling(128, 32, teams=4, ahead=True),
        512: AttentionTiling(128, 16, teams=2, ahead=True),
    },
    packed_decode={
        64: DecodeTiling(2, 32, 64, resident=8, ahead=True),
        128: DecodeTiling(1, 128, 16, resident=8, ahead=True),
        256: DecodeTiling(4, 64, 32, resident=3, ahead=True),
        512: DecodeTiling(8, 64, 16, resident=2, ahead=True),
    },
    narrow_prefill=AttentionTiling(192, 64, teams=8, stages=2),
    dense_gemv=(GemvTiling(1, 2, 16), GemvTiling(4, 4, 8, groups_per_core=3)),
    quantized_gemv={
        4: (
            GemvTiling(1, 2, 32, per_core=32),
            GemvTiling(8, 2, 16, per_core=32),
            GemvTiling(16, 2, 16, per_core=16),
        ),
        8: (
            GemvTiling(1, 2, 16, ahead=True, per_core=16),
            GemvTiling(8, 2, 16, per_core=32),
            GemvTiling(16, 2, 16, per_core=16),
            GemvTiling(32, 2, 8, per_core=8),
        ),
    },
    format_gemv={
        **dict.fromkeys(("nvfp4", "q3_k", "q5_k", "q6_k", "q8_0"), _ROOMY_GEMV),
        **dict.fromkeys(("q4_k", "iq4_xs"), (GemvTiling(1, 2, 28, per_core=28), *_ROOMY_GEMV[1:])),
    },
    experts=(GemvTiling(1, 1, 24, ahead=True, per_core=24),),
    plain_experts=(GemvTiling(1, 1, 32, per_core=32),),
    delta_step_threads=256,
    scan=ScanTiling(64, teams=2, stages=4),
    mamba_scan=ScanTiling(32, teams=2, stages=4, groups_per_core=1),
    tiled_gemm={
        4: (
            GemmTiling(32, 8, 4, 2, 128, stages=3, groups_per_core=4),
            GemmTiling(96, 8, 4, 2, 128, stages=3, groups_per_core=2),
        ),
        8: (GemmTiling(96, 16, 4, 2, 64, stages=3, groups_per_core=2),),
        16: (GemmTiling(96, 16, 4, 2, 64, stages=3, groups_per_core=2),),
    },
    tiled_rows=range(17, 321),
    skinny_rows=160,
    alternatives=(NARROW_GEMV,),
)


def nvcc_command(nvcc):
    architecture = os.environ.get("CUDA_ARCH", "sm_90")
    return [
        *(nvcc, "-x", "cu", "-cubin", f"-arch={architecture}", "-std=c++20", "-O3"),
        *("--expt-relaxed-constexpr", "-Werror", "all-warnings", f"-I{HERE}"),
    ]


def build_launcher(nvcc):
    import nanobind

    sources = [HERE / "launcher.cpp", *(CSRC / "launcher").glob("*.hpp")]
    if LAUNCHER.exists() and all(s.stat().st_mtime < LAUNCHER.stat().st_mtime for s in sources):
        return
    root = Path(nanobind.__file__).parent
    includes = (
        CSRC,
        root / "include",
        root / "ext/robin_map/include",
        sysconfig.get_path("include"),
    )
    command = [
        *(nvcc, "-shared", "-O2", "-std=c++17", "-cudart", "none", "-DNDEBUG", "-ldl"),
        *("-Xcompiler", "-fPIC,-fvisibility=hidden,-fno-strict-aliasing", "-DNB_DOMAIN=rehearsal"),
        *(f"-I{path}" for path in includes),
        *(sources[0], root / "src/nb_combined.cpp", "-o", LAUNCHER),
    ]
    subprocess.run(command, check=True)


def main():
    nvcc = shutil.which("nvcc")
    if nvcc is None:
        raise SystemExit("The rehearsal needs nvcc, from the CUDA toolkit, on PATH.")
    build([CUDA], OUTPUT, BUILD / "rehearsal-work", nvcc_command(nvcc), suffix=".cubin")
    build_launcher(nvcc)


if __name__ == "__main__":
    main()
