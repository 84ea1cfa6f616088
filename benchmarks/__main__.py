"""Kernel benchmarks on an Intel GPU, an NVIDIA GPU or the CPU device, whichever comes first."""

import argparse
import importlib
import re
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import attention, cliffs, linear, report
from benchmarks.cases import measure, measure_ceilings
from vllm_arc import device
from vllm_arc.device.cpu import CpuDevice


def _choose_device(build: bool) -> None:
    if device.find():
        return
    if not torch.cuda.is_available():
        return device.use(CpuDevice())
    if build:
        subprocess.run([sys.executable, "-m", "tests.rehearsal.build"], check=True)
    device.use(importlib.import_module("tests.rehearsal.device").CudaDevice())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", default="", help="only names that match this pattern")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"))
    parser.add_argument("--no-build", action="store_true", help="the NVIDIA kernels are built")
    arguments = parser.parse_args()
    _choose_device(not arguments.no_build)
    cases = [c for c in (*linear.cases(), *attention.cases()) if re.search(arguments.cases, c.name)]
    sweep = re.search(arguments.cases, "cliffs")
    if not cases and not sweep:
        raise SystemExit(f"No case matches {arguments.cases!r}.")

    card, ceilings = device.current().card.name, measure_ceilings()
    print(f"{card}: " + ", ".join(f"{value:.4g} {unit}" for unit, value in ceilings.items()))
    rows = []
    for case in cases:
        rows.append(measure(case, ceilings))
        print(report.describe(rows[-1]), flush=True)
    by_rows = cliffs.measure() if sweep and device.current().is_gpu else {}
    report.write(arguments.output, card, ceilings, rows, by_rows)
    print(f"kernels.json and kernels.png are in {arguments.output}")


if __name__ == "__main__":
    main()
