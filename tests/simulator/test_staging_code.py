"""The interpreter has no caches, so only the machine code shows that host staging bypasses them."""

import re

import pytest


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("publish_slot", {"store.ugm.d32x4", "store.ugm.d32", "load.ugm.d32"}),
        ("gather_slots", {"load.ugm.d32x4"}),
        ("sum_slots_bf16", {"load.ugm.d32x4"}),
    ],
)
def test_shared_memory_is_never_cached(name, expected, simulated):
    listing = simulated.load(simulated.manifest.kernels[name]).binary.listing.read_text()
    assert set(re.findall(r"(\w+\.ugm\.\w+)\.a64\.uc\.uc", listing)) == expected
    assert bool(re.search(r"fence\.ugm\.\w+\.sys", listing)) == (name == "publish_slot")
