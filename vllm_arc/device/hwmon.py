"""A card's power and temperatures, from the hwmon files of Linux's xe and i915 drivers.

Neither driver reports power. Both count energy in microjoules, in `energyN_input`, and give
temperatures in thousandths of a degree, in `tempN_input`. xe labels its channels, and which of them
exist depends on the card and the kernel. i915 has one of each, without a label.
"""

import contextlib
import time
from pathlib import Path

ROOT = Path("/")
# i915 also has devices named i915_gt0 and so on, which count a part of the same energy.
_DRIVERS = ("xe", "i915")
_UNLABELLED = {"energy": "card", "temp": "pkg"}  # xe's words for what i915's channels measure
_SHORTEST_SECONDS = 0.5  # the counter advances in steps, which would show in a shorter average


def _channels(pci_address: str, kind: str) -> dict[str, int]:
    found = {}
    for path in sorted(ROOT.glob(f"sys/bus/pci/devices/{pci_address}/hwmon/*/{kind}*_input")):
        with contextlib.suppress(OSError, ValueError):  # the firmware may fail to answer
            if path.with_name("name").read_text().strip() in _DRIVERS:
                label = path.with_name(path.name.replace("input", "label"))
                name = label.read_text().strip() if label.exists() else _UNLABELLED[kind]
                found[name] = int(path.read_text())
    return found


class Sensors:
    """Reads the card at a PCI address such as 0000:03:00.0. Results go by the sensor's label."""

    def __init__(self, pci_address: str) -> None:
        self._address = pci_address
        self._since, self._energies = time.monotonic(), _channels(pci_address, "energy")
        self._watts: dict[str, float] = {}

    def celsius(self) -> dict[str, float]:
        return {name: value / 1e3 for name, value in _channels(self._address, "temp").items()}

    def watts(self) -> dict[str, float]:
        """Returns the mean power since the previous call."""
        if (seconds := time.monotonic() - self._since) >= _SHORTEST_SECONDS:
            before, self._energies = self._energies, _channels(self._address, "energy")
            self._since += seconds
            self._watts = {
                name: (energy - before[name]) / 1e6 / seconds
                for name, energy in self._energies.items()
                if energy >= before.get(name, energy + 1)
            }
        return self._watts
