"""The CPU device and the stand-in cards, on the releases that a card's installation gets."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# Each release of torch, and the SYCL runtime that its xpu build pins.
STACKS = {"2.14.0": "2026.1.0", "2.15.0": "2026.1.2"}
TESTS = [
    "tests/compilation",
    "tests/contracts",
    "tests/plugin/test_xpu.py",
    "tests/engine/test_decode_step.py",
    "tests/engine/test_parity.py",
    "tests/driver/test_graphs.py",
    "tests/driver/test_launches.py::test_the_build_options_arrive",
]


@pytest.mark.slow
@pytest.mark.parametrize(("torch", "runtime"), STACKS.items())
def test_a_copy_of_the_checkout(torch, runtime, tmp_path):
    copy = tmp_path / "checkout"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.so"))
    (pins := tmp_path / "pins.txt").write_text(f"torch=={torch}\nintel-sycl-rt=={runtime}\n")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST", "MAKE"))}
    settings = {"TORCH": torch, "UV_CONSTRAINT": str(pins), "PYTHON": sys._base_executable}
    there = {"cwd": copy, "env": inherited | settings, "check": True}
    try:
        subprocess.run(["make", "simulator", "DEVICE=cpu"], **there)
        version = f"import torch; assert torch.__version__.startswith({torch!r})"
        subprocess.run([".venv/bin/python", "-c", version], **there)
        subprocess.run([".venv/bin/pytest", "-q", "-x", *TESTS], **there)
    finally:
        shutil.rmtree(copy)
