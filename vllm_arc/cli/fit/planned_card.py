"""A device that stands for a card that need not be here, so that vLLM builds a config for it."""

import contextlib
import os
from collections.abc import Iterator

from vllm_arc.device import chosen_device, use_device
from vllm_arc.device.cards import OFFERED_SHARE, Card
from vllm_arc.device.cpu import CpuDevice


class PlannedCard(CpuDevice):
    """Gives a card's description and memory. It starts no runtime."""

    def __init__(self, card: Card, reserved_gib: float) -> None:
        super().__init__()
        self.card, self._reserved = card, int(reserved_gib * 2**30)

    def total_memory(self) -> int:
        return int((self.card.memory or 0) * OFFERED_SHARE)

    def free_memory(self) -> int:
        return max(self.total_memory() - self._reserved, 0)


@contextlib.contextmanager
def planning_for(card: Card, reserved_gib: float) -> Iterator[None]:
    """Makes `card` the current device. Other programs hold `reserved_gib` of its memory."""
    before = chosen_device()
    use_device(PlannedCard(card, reserved_gib))
    # vLLM inspects a new architecture in a child process, which needs a platform too.
    os.environ["VLLM_ARC_DEVICE"] = "cpu"
    try:
        yield
    finally:
        use_device(before)
