"""The Intel GPUs that Linux lists in sysfs.

Reading them needs no torch, driver library or permission, and does not wake a card.
"""

from dataclasses import dataclass
from pathlib import Path

from vllm_arc.device.cards import DISCRETE, FAMILIES, Card, Family

_INTEL = 0x8086
_DISPLAY_CLASS = 0x03
_INTEGRATED_ADDRESS = "0000:00:02.0"


@dataclass(frozen=True)
class PciGpu:
    """An Intel GPU on the PCI bus."""

    address: str
    device_id: int
    kernel_driver: str | None
    render_node: str | None  # such as /dev/dri/renderD128, which a container may still lack
    bar_bytes: int | None  # the size of BAR 2, through which the host reaches the card's memory

    @property
    def card(self) -> Card | None:
        return DISCRETE.get(self.device_id)

    @property
    def family(self) -> Family | None:
        return FAMILIES.get(self.device_id)

    @property
    def discrete(self) -> bool:
        return self.family.discrete if self.family else self.address != _INTEGRATED_ADDRESS

    @property
    def name(self) -> str:
        return name_of(self.device_id)


def name_of(device_id: int) -> str:
    """Returns a name for a PCI device id: the card's, or else the family's with the id."""
    if card := DISCRETE.get(device_id):
        return card.name
    family = FAMILIES.get(device_id)
    return f"{family.name if family else 'Intel'} GPU {device_id:04x}"


def _number(path: Path) -> int | None:
    try:
        return int(path.read_text(), 16)
    except (OSError, ValueError):
        return None


def _bar_bytes(directory: Path) -> int | None:
    # `resource` has a line "start end flags" for each BAR, and memory is behind BAR 2.
    try:
        line = (directory / "resource").read_text().splitlines()[2]
        start, end, _ = (int(field, 16) for field in line.split())
    except (OSError, ValueError, IndexError):
        return None
    return end - start + 1 if end > start else None


def intel_gpus(root: Path = Path("/")) -> list[PciGpu]:
    """Returns the Intel GPUs, discrete cards first and then by address.

    A container sees all of its host's GPUs here, and WSL2 sees none.
    """
    gpus = []
    for directory in root.glob("sys/bus/pci/devices/*"):
        if _number(directory / "vendor") != _INTEL:
            continue
        device_id, pci_class = _number(directory / "device"), _number(directory / "class")
        if device_id is None or pci_class is None or pci_class >> 16 != _DISPLAY_CLASS:
            continue
        if (directory / "physfn").exists():  # an SR-IOV function, set aside for a virtual machine
            continue
        driver, node = directory / "driver", next(directory.glob("drm/renderD*"), None)
        gpus.append(
            PciGpu(
                directory.name,
                device_id,
                driver.readlink().name if driver.is_symlink() else None,
                f"/dev/dri/{node.name}" if node else None,
                _bar_bytes(directory),
            )
        )
    return sorted(gpus, key=lambda gpu: (not gpu.discrete, gpu.address))
