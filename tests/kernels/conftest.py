import zlib

import pytest
import torch

from tests.support import devices
from tests.support.memory import GuardedMemory
from vllm_arc.device.cards import DISCRETE
from vllm_arc.ops.arrivals import arrival_counters


def pytest_itemcollected(item):
    """Marks a test as slow if it has `slow_if_simulated` and runs on a simulated card."""
    simulated = item.callspec.params["each_device"] in devices.SIMULATED
    if simulated and item.get_closest_marker("slow_if_simulated"):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def seeded_and_guarded(request, each_device):
    torch.manual_seed(zlib.crc32(request.node.name.encode()))
    with GuardedMemory() as memory:
        yield
    memory.check()
    assert not arrival_counters(each_device).any(), "a kernel left a counter above zero"


@pytest.fixture(
    params=[pytest.param(torch.float16, marks=pytest.mark.slow_if_simulated), torch.bfloat16],
    ids=["f16", "bf16"],
)
def dtype(request):
    return request.param


@pytest.fixture
def gpu_sized_groups(each_device, monkeypatch):
    """Plans as for a real card, so that work is split among sub-groups and work-groups."""
    if not (each_device.is_gpu or devices.is_simulated(each_device)):
        _ = each_device.manifest  # chosen for the real device
        monkeypatch.setattr(each_device, "card", DISCRETE[0xE20B])
