"""Compiles the kernel catalog: python -m tools.build_kernels OUTPUT_DIR WORK_DIR"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tools import facts, toolchain
from tools.catalog import instances
from tools.entry import CSRC, render
from tools.targets import TARGETS, Target

_SPIRV_EXTENSIONS = "+SPV_INTEL_subgroup_matrix_multiply_accumulate,+SPV_INTEL_2d_block_io"


def spirv_compiler() -> list[str]:
    """Returns the command, without its files, that compiles device code to SPIR-V."""
    return [
        str(toolchain.icpx()),
        *("-fsycl", "-fsycl-device-only", "-fsycl-device-obj=spirv", "-std=c++20", "-O2"),
        *("-fno-sycl-instrument-device-code", "-fno-sycl-dead-args-optimization"),
        # The compiler's default assumes that there is no infinity and no NaN.
        "-fp-model=precise",
        *("-Xspirv-translator", f"-spirv-ext={_SPIRV_EXTENSIONS}"),
        *("-Wall", "-Werror", "-Wno-ignored-attributes", "-Wno-sign-compare"),
    ]


def _write_if_changed(path: Path, text: str) -> None:
    """Leaves an unchanged file's time alone, so that ninja does not rebuild from it."""
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def _escape(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def manifest_of(target: Target, suffix: str = ".spv", emulated: bool = False) -> dict[str, Any]:
    """Returns the content of the target's manifest.json. See build() for the arguments."""
    return {
        "target": target.name,
        "subgroup_size": target.subgroup_size,
        "tile_columns": target.tile_columns,
        "skinny_rows": target.skinny_rows,
        "tiled_rows": (target.tiled_rows.start, target.tiled_rows.stop),
        "needs_xmx": target.xmx and not emulated,
        "suffix": suffix,
        "facts": facts.collect(),
        "kernels": {instance.name: render(instance).manifest for instance in instances(target)},
    }


def build(
    targets: Iterable[Target],
    output: Path,
    work: Path,
    compiler: Sequence[str],
    suffix: str = ".spv",
    emulated: bool = False,
) -> None:
    """Brings `output`/<target>/ up to date: a module per kernel, and manifest.json.

    `work` holds the generated sources and ninja's state, and `suffix` ends a module's file name.
    `emulated` says that `compiler` replaces the XMX instructions, so the kernels need no XMX.
    """
    output, work = output.resolve(), work.resolve()
    rules = []
    for target in targets:
        command = shlex.join([*compiler, f"-I{CSRC}", f'-DXE_TARGET_HEADER="{target.header}"'])
        rules += [
            f"rule {target.name}",
            f"  command = {command.replace('$', '$$')} -MD -MF $depfile $in -o $out",
            "  deps = gcc",
            f"  description = {target.name} $name",
        ]
        for instance in instances(target):
            source = work / target.name / f"{instance.name}.cpp"
            module = output / target.name / f"{instance.name}{suffix}"
            _write_if_changed(source, render(instance).source)
            rules += [
                f"build {_escape(module)}: {target.name} {_escape(source)}",
                f"  name = {instance.name}",
                f"  depfile = {target.name}/{instance.name}.d",
            ]
        manifest = manifest_of(target, suffix, emulated)
        _write_if_changed(output / target.name / "manifest.json", json.dumps(manifest))
        for stale in (output / target.name).glob(f"*{suffix}"):
            if stale.stem not in manifest["kernels"]:
                stale.unlink()
    _write_if_changed(work / "build.ninja", "\n".join(rules) + "\n")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    ninja = shutil.which("ninja", path=path) or "ninja"
    if subprocess.run([ninja, "-C", str(work)], check=False).returncode:
        raise SystemExit("A kernel did not compile; see the messages above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("work", type=Path)
    arguments = parser.parse_args()
    build(TARGETS.values(), arguments.output, arguments.work, spirv_compiler())


if __name__ == "__main__":
    main()
