"""What a worker tells /metrics about its card. Reading it queues nothing on the card."""

from typing import Any

from vllm_arc.device import current_device
from vllm_arc.device.hwmon import Sensors


class CardReadings:
    def __init__(self, engine: int, rank: int) -> None:
        device = current_device()
        address = device.pci_address
        self._sensors = Sensors(address) if address else None
        self._labels = [str(engine), str(rank), device.card.name, address or ""]

    def read(self, is_asleep: bool) -> dict[str, Any]:
        """Returns the labels and the values of patches/metrics.py. None stands for unknown."""
        device, sensors = current_device(), self._sensors
        return {
            "labels": self._labels,
            "memory_total_bytes": device.total_memory(),
            "memory_free_bytes": device.known_free_memory(),
            "memory_engine_bytes": device.reserved_memory(),
            "asleep": int(is_asleep),
            "power_watts": sensors.watts() if sensors else {},
            "temperature_celsius": sensors.celsius() if sensors else {},
        }
