"""A card's sensors, in made-up sysfs trees that follow Linux's xe_hwmon.c and i915_hwmon.c."""

import pytest
from prometheus_client import REGISTRY

from vllm_arc.device import current_device, hwmon
from vllm_arc.patches import metrics
from vllm_arc.worker.card_readings import CardReadings

ADDRESS = "0000:03:00.0"
TREES = {
    "xe": {
        "hwmon2": {
            "name": "xe",
            "energy1_input": 5_000_000,
            "energy1_label": "card",
            "energy2_input": 4_000_000,
            "energy2_label": "pkg",
            "temp2_input": 51_000,
            "temp2_label": "pkg",
            "temp2_crit": 100_000,
            "temp3_input": 48_500,
            "temp3_label": "vram",
            "temp4_input": "",
            "temp4_label": "mctrl",
            "power1_max": 190_000_000,
        }
    },
    "i915": {
        "hwmon2": {"name": "i915", "energy1_input": 5_000_000, "temp1_input": 51_000},
        "hwmon3": {"name": "i915_gt0", "energy1_input": 1},
    },
    "none": {},
}


@pytest.mark.parametrize(
    ("driver", "watts", "celsius"),
    [
        ("xe", {"card": 150, "pkg": 0}, {"pkg": 51, "vram": 48.5}),
        ("i915", {"card": 150}, {"pkg": 51}),
        ("none", {}, {}),
    ],
)
def test_the_gauges_of_each_driver(driver, watts, celsius, tmp_path, monkeypatch):
    card, now = tmp_path / "sys/bus/pci/devices" / ADDRESS / "hwmon", [100.0]
    for directory, files in TREES[driver].items():
        (card / directory).mkdir(parents=True)
        for name, value in files.items():
            (card / directory / name).write_text(f"{value}\n")
    monkeypatch.setattr(hwmon, "ROOT", tmp_path)
    monkeypatch.setattr(hwmon.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(type(current_device()), "pci_address", ADDRESS)
    readings = CardReadings(engine=driver, rank=1)
    assert readings.read(is_asleep=False)["power_watts"] == {}

    now[0] += 2
    if watts:
        (card / "hwmon2" / "energy1_input").write_text("305000000\n")
    for _ in range(2):  # a second reader at the same moment gets the same mean
        metrics.record(readings.read(is_asleep=False))
        for name, expected in (("power_watts", watts), ("temperature_celsius", celsius)):
            assert expected == {
                sample.labels["sensor"]: sample.value
                for family in REGISTRY.restricted_registry([f"vllm_arc:card_{name}"]).collect()
                for sample in family.samples
                if (sample.labels["engine"], sample.labels["pci_address"]) == (driver, ADDRESS)
            }
