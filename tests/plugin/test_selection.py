"""The switches and `--device`."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from vllm_arc import device, register_platform
from vllm_arc.config import device_flag
from vllm_arc.device import current_device
from vllm_arc.device.cpu import CpuDevice

without_a_card = pytest.mark.skipif(torch.xpu.is_available(), reason="there is an Intel GPU")


@pytest.fixture
def select(monkeypatch):
    def set_switches(**switches):
        monkeypatch.setattr(device, "_current", None)
        for name, value in switches.items():
            monkeypatch.setenv(f"VLLM_ARC_{name}", value)

    return set_switches


def parse(value):
    parser = argparse.ArgumentParser(exit_on_error=False)
    device_flag.add_device_flag(parser)
    device_flag.add_device_flag(parser)
    return parser.parse_args(["--device", value]).device


def test_the_flag_checks_the_mode(select):
    select(DEVICE=" CPU ")
    assert [parse("cpu"), parse("auto")] == ["cpu", "auto"]
    with pytest.raises(argparse.ArgumentError, match="invalid choice"):
        parse("cuda")
    with pytest.raises(argparse.ArgumentError, match="VLLM_ARC_DEVICE=cpu"):
        parse("xpu")


@without_a_card
def test_the_flag_cannot_choose_the_cpu(select):
    select(DEVICE="")
    with pytest.raises(argparse.ArgumentError, match="Set VLLM_ARC_DEVICE=cpu"):
        parse("cpu")


@pytest.mark.parametrize(
    ("switches", "message"),
    [
        ({"DEVICE": "gpu"}, "VLLM_ARC_DEVICE='gpu' is not valid. Use auto or xpu or cpu"),
        ({"KERNELS": "xe3"}, "VLLM_ARC_KERNELS='xe3' is not valid"),
        pytest.param({"DEVICE": "xpu"}, "No Intel GPU can be used", marks=without_a_card),
    ],
)
def test_a_switch_that_cannot_be_followed_is_an_error(select, switches, message):
    select(**switches)
    assert register_platform() is not None
    with pytest.raises(device.DeviceError, match=message):
        current_device()


def test_kernels_that_cannot_run_here_are_refused(tmp_path):
    with pytest.raises(device.DeviceError, match="xe2 cannot run on the CPU"):
        _ = CpuDevice("xe2").manifest
    with pytest.raises(device.DeviceError, match="make setup"):
        _ = CpuDevice("generic", tmp_path).manifest


@without_a_card
def test_serve_on_xpu_without_a_card_says_why():
    environment = {name: value for name, value in os.environ.items() if name != "VLLM_ARC_DEVICE"}
    command = [Path(sys.executable).with_name("vllm"), "serve", "any", "--device", "xpu"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "No Intel GPU can be used" in result.stderr and "VLLM_ARC_DEVICE=cpu" in result.stderr
    assert "Traceback" not in result.stderr
    assert "Platform plugin arc is activated" not in result.stdout
