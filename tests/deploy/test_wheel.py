"""A wheel of the kernels that are already built: what it holds, and that it works by itself."""

import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from vllm_arc.device.manifest import SHIPPED_KERNELS

PACKAGE = SHIPPED_KERNELS.parent
LAUNCH = """
import torch
from vllm_arc import device
from vllm_arc.device import current_device
from vllm_arc.ops import activation, reference

x = torch.randn(3, 64).half()
expected = reference.gated_activation(x, "silu").half()
torch.testing.assert_close(activation.gated_activation(x, "silu"), expected)
print(device.runtime.launcher().__file__)
print(next(iter(current_device().manifest.kernels.values())).path)
"""


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    directory, programs = tmp_path_factory.mktemp("wheel"), Path(sys.executable).parent
    options = ["--wheel", "--no-build-isolation", "--python", sys.executable, "-o", directory]
    # Optimizing the launcher is much of the time, and changes nothing that is checked here.
    settings = [f"PREBUILT_KERNELS={SHIPPED_KERNELS}", "CMAKE_CXX_FLAGS_RELEASE=-O0"]
    subprocess.run(
        [programs / "uv", "build", *options, *(f"-Ccmake.define.{s}" for s in settings)],
        cwd=PACKAGE.parent,
        env={**os.environ, "PATH": f"{programs}:{os.environ['PATH']}"},
        check=True,
    )
    (wheel,) = directory.glob("*.whl")
    assert wheel.name.endswith("linux_x86_64.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(directory / "site")
    return directory / "site"


def files(directory):
    paths = (path for path in directory.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(directory) for path in paths if path.is_file()}


def test_it_holds_the_package_and_nothing_else(unpacked):
    (information,) = unpacked.glob("*.dist-info")
    assert set(unpacked.iterdir()) == {information, unpacked / "vllm_arc"}
    assert files(unpacked / "vllm_arc") == files(PACKAGE)
    entry_points = (information / "entry_points.txt").read_text()
    assert "vllm-arc = vllm_arc.cli:main" in entry_points
    assert "[vllm.platform_plugins]" in entry_points


def test_the_launcher_names_no_path_of_the_build(unpacked):
    (launcher,) = unpacked.glob("vllm_arc/_launcher*.so")
    section = subprocess.check_output(["readelf", "--dynamic", launcher], text=True)
    assert "[libsycl.so.9]" in section and "PATH" not in section


def test_it_runs_a_kernel_without_the_checkout_or_a_compiler(unpacked):
    # -S leaves out the hook that sends imports to the checkout.
    path = f"{unpacked}:{sysconfig.get_path('purelib')}"
    output = subprocess.check_output(
        [sys.executable, "-S", "-B", "-c", LAUNCH],
        cwd=unpacked.parent,
        env={"PYTHONPATH": path, "PATH": "", "VLLM_ARC_DEVICE": "cpu"},
        text=True,
    )
    assert [Path(line).is_relative_to(unpacked) for line in output.splitlines()] == [True, True]
