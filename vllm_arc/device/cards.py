"""What launch planning needs to know about a card, and the table of known ones."""

from dataclasses import dataclass

_THREADS_PER_ENGINE = 8


@dataclass(frozen=True)
class Card:
    name: str
    target: str  # the best set of kernels that it can run
    cores: int
    threads_per_core: int  # resident sub-groups
    bandwidth: float | None = None  # rated, in GB/s

    @property
    def threads(self) -> int:
        return self.cores * self.threads_per_core


def _alchemist(name: str, cores: int, bandwidth: float) -> Card:
    return Card(name, "xehpg", cores, 16 * _THREADS_PER_ENGINE, bandwidth)


def _battlemage(name: str, cores: int, bandwidth: float) -> Card:
    return Card(name, "xe2", cores, 8 * _THREADS_PER_ENGINE, bandwidth)


# By PCI device id, which, unlike the name, does not depend on the driver.
DISCRETE = {
    0x56A0: _alchemist("Arc A770", 32, 560),
    0x56A1: _alchemist("Arc A750", 28, 512),
    0xE209: _battlemage("Arc B580", 20, 456),
    0xE20B: _battlemage("Arc B580", 20, 456),
    0xE20C: _battlemage("Arc B570", 18, 380),
    0xE211: _battlemage("Arc Pro B60", 20, 456),
    0xE212: _battlemage("Arc Pro B50", 16, 224),
    0xE222: _battlemage("Arc Pro B65", 20, 608),
    0xE223: _battlemage("Arc Pro B70", 32, 608),
}

# Integrated GPUs come in several sizes under one id, so only their target is listed.
_INTEGRATED_TARGETS = {
    **dict.fromkeys((0x7D40, 0x7D45, 0x7D55, 0x7DD5), "generic"),  # Meteor Lake
    **dict.fromkeys((0x6420, 0x64A0, 0x64B0), "xe2"),  # Lunar Lake
    **dict.fromkeys((*range(0xB080, 0xB088), 0xB08F, 0xB090, 0xB0A0, 0xB0B0), "xe2"),  # Panther
}


@dataclass(frozen=True)
class Capabilities:
    """A GPU's own report of itself."""

    device_id: int
    name: str
    engines: int
    subgroup_sizes: tuple[int, ...]
    has_dpas: bool
    has_2d_block_io: bool


def identify(gpu: Capabilities) -> Card:
    if card := DISCRETE.get(gpu.device_id):
        return card
    # DPAS works only at a GPU's smallest sub-group size.
    narrow = 8 in gpu.subgroup_sizes
    reported = "generic"
    if gpu.has_dpas and narrow:
        reported = "xehpg"
    elif gpu.has_dpas and gpu.has_2d_block_io:
        reported = "xe2"
    engines_per_core = 16 if narrow else 8
    return Card(
        gpu.name,
        _INTEGRATED_TARGETS.get(gpu.device_id, reported),
        max(gpu.engines // engines_per_core, 1),
        engines_per_core * _THREADS_PER_ENGINE,
    )
