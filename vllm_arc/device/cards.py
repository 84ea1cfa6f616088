"""What launch planning needs to know about a card, and the table of known ones."""

from dataclasses import dataclass

_THREADS_PER_ENGINE = 8
# The share of a card's memory that the Linux driver offers. It keeps the rest for itself, although
# the total that SYCL reports for Battlemage includes it.
OFFERED_SHARE = 0.95


@dataclass(frozen=True)
class Card:
    """The facts about a card that launch geometry and the fit check use."""

    name: str
    target: str  # the best set of kernels that it can run
    cores: int
    threads_per_core: int  # resident sub-groups
    bandwidth: float | None = None  # rated, in GB/s
    memory: int | None = None  # rated, in bytes, where the PCI id determines it

    @property
    def threads(self) -> int:
        """Returns the number of sub-groups that the whole card holds at once."""
        return self.cores * self.threads_per_core


def _alchemist(name: str, cores: int, bandwidth: float, gib: int | None) -> Card:
    memory = None if gib is None else gib << 30
    return Card(name, "xehpg", cores, 16 * _THREADS_PER_ENGINE, bandwidth, memory)


def _battlemage(name: str, cores: int, bandwidth: float, gib: int) -> Card:
    return Card(name, "xe2", cores, 8 * _THREADS_PER_ENGINE, bandwidth, gib << 30)


# The key is the PCI device id, which, unlike the name, does not depend on the driver.
DISCRETE = {
    0x56A0: _alchemist("Arc A770", 32, 560, None),  # sold with 8 GiB and with 16
    0x56A1: _alchemist("Arc A750", 28, 512, 8),
    0x56A2: _alchemist("Arc A580", 24, 512, 8),
    0x56A5: _alchemist("Arc A380", 8, 186, 6),
    0x56A6: _alchemist("Arc A310", 6, 124, 4),
    0xE209: _battlemage("Arc B580", 20, 456, 12),
    0xE20B: _battlemage("Arc B580", 20, 456, 12),
    0xE20C: _battlemage("Arc B570", 18, 380, 10),
    0xE211: _battlemage("Arc Pro B60", 20, 456, 24),
    0xE212: _battlemage("Arc Pro B50", 16, 224, 16),
    0xE222: _battlemage("Arc Pro B65", 20, 608, 32),
    0xE223: _battlemage("Arc Pro B70", 32, 608, 32),
}


@dataclass(frozen=True)
class Family:
    """A GPU generation. A PCI id tells this much even of a GPU that DISCRETE does not list."""

    name: str
    target: str | None  # None where it must be derived from the GPU's Capabilities
    discrete: bool
    kernel_driver: str
    linux: tuple[int, int] | None = None  # the oldest Linux that supports it, if that is recent


ALCHEMIST = Family("Alchemist", "xehpg", True, "i915")
# Iris Xe and UHD graphics. torch's xpu build warns that it does not support them.
XE_LP = Family("Xe-LP", None, False, "i915")
DG1 = Family("Xe-LP", None, True, "i915")  # the same, as a card

_FAMILIES = {
    ALCHEMIST: (*range(0x4F80, 0x4F89), *range(0x5690, 0x5698), *range(0x56A0, 0x56A7),
                *range(0x56AF, 0x56B4), *range(0x56BA, 0x56C3)),
    Family("Battlemage", "xe2", True, "xe", (6, 12)):
        (0xE202, 0xE209, 0xE20B, 0xE20C, 0xE20D, 0xE210, 0xE211, 0xE212, 0xE215, 0xE216),
    Family("Battlemage", "xe2", True, "xe", (6, 17)): range(0xE220, 0xE224),
    Family("Meteor Lake", "generic", False, "i915"): (0x7D40, 0x7D45, 0x7D55, 0x7DD5),
    Family("Arrow Lake", "generic", False, "i915"): (0x7D41, 0x7D67),
    Family("Arrow Lake", "xehpg", False, "i915"): (0x7D51, 0x7DD1),
    Family("Lunar Lake", "xe2", False, "xe", (6, 12)): (0x6420, 0x64A0, 0x64B0),
    Family("Panther Lake", "xe2", False, "xe"):
        (*range(0xB080, 0xB088), 0xB08F, 0xB090, 0xB0A0, 0xB0B0),
    Family("Wildcat Lake", "xe2", False, "xe"): (0xFD80, 0xFD81),
    Family("Nova Lake", None, False, "xe"):
        (*range(0xD740, 0xD746), 0xD74A, 0xD74B, *range(0xD750, 0xD758), 0xD75F),
    Family("Crescent Island", None, True, "xe"): range(0x674C, 0x6751),
    DG1: range(0x4905, 0x490A),
    XE_LP: (*range(0x4626, 0x46D5), *range(0x4C80, 0x4C9B), *range(0x9A40, 0x9A79),
            *range(0xA720, 0xA7AE)),
}  # fmt: skip
FAMILIES = {device_id: family for family, ids in _FAMILIES.items() for device_id in ids}


@dataclass(frozen=True)
class Capabilities:
    """What a GPU reports about itself through torch."""

    device_id: int
    name: str
    engines: int
    subgroup_sizes: tuple[int, ...]
    has_dpas: bool
    has_2d_block_io: bool


def identify(gpu: Capabilities) -> Card:
    """Returns the table's card for this PCI id, or else one derived from the GPU's capabilities."""
    if card := DISCRETE.get(gpu.device_id):
        return card
    # SYCL asks the ocloc library about DPAS, and reports none where that is not installed, so a
    # known family's target takes precedence. DPAS works only at a GPU's smallest sub-group size.
    narrow = 8 in gpu.subgroup_sizes
    reported = "generic"
    if gpu.has_dpas and narrow:
        reported = "xehpg"
    elif gpu.has_dpas and gpu.has_2d_block_io:
        reported = "xe2"
    engines_per_core = 16 if narrow else 8
    family = FAMILIES.get(gpu.device_id)
    return Card(
        gpu.name,
        family.target if family and family.target else reported,
        max(gpu.engines // engines_per_core, 1),
        engines_per_core * _THREADS_PER_ENGINE,
    )


def kept_free(total: int) -> int:
    """Returns the bytes that an engine leaves unused on a card of `total` bytes."""
    return total // 50
