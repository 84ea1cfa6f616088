"""The cards that can be simulated."""

from dataclasses import dataclass, replace

from vllm_arc.device.cards import DISCRETE, Card


@dataclass(frozen=True)
class SimulatedCard:
    name: str
    chip: str  # as ocloc calls it
    device_id: int
    register_bytes: int
    engines_per_core: int

    @property
    def card(self) -> Card:
        """The card that launches are planned for, renamed so that no log passes it off as real."""
        real = DISCRETE[self.device_id]
        return replace(real, name=f"a simulated {real.name}")


CARDS = {
    card.name: card
    for card in (
        SimulatedCard("a770", "acm-g10", 0x56A0, register_bytes=32, engines_per_core=16),
        SimulatedCard("b580", "bmg-g21", 0xE20B, register_bytes=64, engines_per_core=8),
        SimulatedCard("b70", "bmg-g31", 0xE223, register_bytes=64, engines_per_core=8),
    )
}
