"""The code that only runs with an Intel GPU, against a stand-in for torch.xpu."""

import inspect
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.plugin import stand_in
from tests.plugin.stand_in import B580, GIB, Xpu
from vllm_arc import register_platform
from vllm_arc.device import DeviceError, cpu, current_device, runtime
from vllm_arc.device.xpu import XpuDevice
from vllm_arc.patches.torch_api import torch_replacements

TORCH_STUBS = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.delenv("VLLM_ARC_DEVICE")
    monkeypatch.setattr("vllm_arc.device._current", None)
    return lambda *cards: Xpu(*cards)._install(monkeypatch.setattr)


@pytest.mark.parametrize("name", stand_in.functions())
def test_the_stand_in_has_torchs_signatures(name):
    def shape(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert shape(getattr(Xpu(), name)) == shape(getattr(torch.xpu, name))


def test_the_stand_in_has_torchs_properties():
    declared = TORCH_STUBS.split("class _XpuDeviceProperties:")[1].split("\n\n")[0]
    assert set(B580) <= set(re.findall(r"(\w+):", declared))
    assert "def _xpu_getCurrentRawStream(device: _int) -> _int" in TORCH_STUBS
    for name in ("beginAllocateCurrentThreadToPool", "endAllocateToPool", "releasePool"):
        assert f"def _xpu_{name}(" in TORCH_STUBS


def test_a_card_is_taken_without_any_setting(machine):
    machine(B580)
    assert register_platform() == "vllm_arc.platform.ArcPlatform"
    device = current_device()
    assert (device.torch_device, device.card.name, device.manifest.target) == (
        torch.device("xpu:0"),
        "Arc B580",
        "xe2",
    )


def test_without_a_card_the_plugin_stays_out(machine):
    machine()
    assert register_platform() is None
    with pytest.raises(DeviceError, match="/dev/dri/renderD"):
        current_device()


@pytest.mark.parametrize(
    ("device_id", "sizes", "dpas", "target"),
    [
        (0x56A0, [8, 16, 32], True, "xehpg"),
        (0x5690, [8, 16, 32], True, "xehpg"),  # an Alchemist that is not in the table
        (0x7D51, [8, 16, 32], False, "xehpg"),  # Arrow Lake-H, without the ocloc library
        (0x7D67, [8, 16, 32], False, "generic"),  # Arrow Lake-S
        (0x7D55, [8, 16, 32], False, "generic"),  # Meteor Lake
        (0x64A0, [16, 32], False, "xe2"),  # Lunar Lake, likewise
        (0xE223, [16, 32], True, "xe2"),
        (0xFFFF, [16, 32], True, "xe2"),
        (0xFFFF, [16, 32], False, "generic"),
    ],
)
def test_each_generation_gets_its_kernels(machine, device_id, sizes, dpas, target):
    changes = {"device_id": device_id, "sub_group_sizes": sizes}
    machine({**B580, **changes, "has_subgroup_matrix_multiply_accumulate": dpas})
    assert XpuDevice().manifest.target == target


def test_the_other_generations_kernels_are_refused(machine):
    machine(B580)
    assert XpuDevice("generic").manifest.target == "generic"
    with pytest.raises(DeviceError, match="xehpg cannot run on Arc B580"):
        _ = XpuDevice("xehpg").manifest


def test_calls_go_to_the_selected_card(machine):
    xpu, device = machine(B580, {**B580, "device_id": 0x56A0}), XpuDevice()
    device.select(1)
    device.seed(7)
    device.synchronize()
    assert xpu._calls == [("set_device", 1), ("seed", 7), ("synchronize", 1)]
    assert device.card.name == "Arc A770"
    with pytest.raises(DeviceError, match="sees only 2"):
        device.select(2)


@pytest.mark.parametrize(
    ("free", "expected"), [(7 * GIB, 5.76), (3 * GIB, 1.76), (0, 5.76), (None, 5.76)]
)
def test_kv_cache_budget(machine, free, expected):
    xpu = machine(B580)
    xpu._reserved, xpu._free = 4 * GIB, free

    def largest_step():
        xpu._peak += GIB

    assert XpuDevice().kv_cache_budget(0.9, 0, largest_step) == pytest.approx(expected * GIB)
    assert XpuDevice().kv_cache_budget(0.5, 0, largest_step) == GIB


def test_kernels_are_loaded_on_torchs_current_queue(machine, monkeypatch):
    machine(B580, B580)
    queue = 0xFFFF800000001000
    monkeypatch.setattr(torch._C, "_xpu_getCurrentRawStream", lambda i: queue + i, raising=False)
    spy = SimpleNamespace(Signature=lambda *a: a, Kernel=lambda *a: SimpleNamespace(launch=a))
    monkeypatch.setattr(runtime, "launcher", lambda: spy)
    device = XpuDevice()
    device.select(1)
    current_queue, _, name, options, signature, blocking = device.kernels["prefill_f16_128"].launch
    assert (current_queue(), name, signature[-1], blocking) == (
        queue + 1,
        "prefill_f16_128",
        1,
        False,
    )
    assert options == ["-ze-opt-greater-than-4GB-buffer-required", "-ze-opt-large-register-file"]


def test_build_options_reach_the_driver(machine, monkeypatch):
    """Given the CPU device's queue, whose driver rejects options that are meant for a GPU."""
    machine(B580)
    monkeypatch.setattr(torch._C, "_xpu_getCurrentRawStream", lambda _: cpu._queue(), raising=False)
    with pytest.raises(DeviceError, match="could not build the generic kernel positions"):
        XpuDevice("generic").kernels["positions"]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, NotImplementedError, KeyError])
def test_the_driver_is_not_blamed_for_what_it_did_not_raise(error, machine, monkeypatch):
    def load(*_):
        raise error("not the driver's")

    machine(B580)
    monkeypatch.setattr(XpuDevice, "load", load)
    with pytest.raises(error, match="not the driver's"):
        XpuDevice("generic").kernels["positions"]


def test_vllms_cuda_streams_become_xpu_streams():
    replacements = {name: new for _, name, new in torch_replacements(XpuDevice())}
    assert replacements["Stream"] is torch.xpu.Stream
    assert replacements["current_stream"].func is torch.xpu.current_stream
    assert replacements["stream"].func is torch.xpu.stream


def test_vllm_starts_a_worker_on_the_card(tmp_path):
    from tests.support.engines import tiny_model

    tiny_model("qwen3", tmp_path)
    subprocess.run([sys.executable, "-m", "tests.plugin.start_on_xpu", tmp_path], check=True)
