"""One card to a process. A process that sees two makes the driver mirror its memory in host RAM,
and the runtime reads the mask when it starts, so the mask is set before the process is."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from typing import Any

from vllm_arc import device

MASK = "ZE_AFFINITY_MASK"
_spawning = threading.Lock()


def _masked() -> list[str]:
    return [entry.strip() for entry in os.environ.get(MASK, "").split(",") if entry.strip()]


def card_number(index: int) -> str:
    """Of the index-th card that this process may use, as a mask names it. torch checks that its
    own indices are those of the Level Zero platform."""
    on = device.current()
    cards = _masked() or list(map(str, on.in_order_of_preference()))
    if index < len(cards):
        return cards[index]
    if not on.is_gpu:  # every process shares the one CPU
        return str(index)
    raise ValueError(
        f"These parallel sizes need at least {index + 1} GPUs here, but there are {len(cards)}. "
        f"Lower them, or check {MASK}."
    )


def _card_of(parallel: Any, local_rank: int) -> str:
    assigned = parallel.assigned_physical_gpu_ids
    return str(assigned[local_rank]) if assigned else card_number(local_rank)


def own_index(parallel: Any, local_rank: int) -> int:
    """Of a worker's card, among those that its process sees."""
    if len(masked := _masked()) == 1:
        return 0
    card = _card_of(parallel, local_rank)
    return masked.index(card) if masked else int(card)


@contextlib.contextmanager
def masking(parallel: Any, local_rank: int, is_worker: bool) -> Iterator[None]:
    """For starting a worker's process, or an engine's, which may be its own one worker."""
    if not is_worker and (parallel.world_size > 1 or parallel.use_ray):
        yield
        return
    if re.search(r":[\d,]*\d", os.environ.get("ONEAPI_DEVICE_SELECTOR", "")):
        # It picks among the cards that a mask leaves, so a mask would change its meaning.
        if is_worker:
            raise ValueError(
                f"With several cards, choose them by {MASK}, and unset ONEAPI_DEVICE_SELECTOR."
            )
        yield
        return
    with _spawning:
        _card_of(parallel, parallel.local_world_size - 1)  # none starts unless all have a card
        before, os.environ[MASK] = os.environ.get(MASK), _card_of(parallel, local_rank)
        try:
            yield
        finally:
            os.environ.update({MASK: before}) if before is not None else os.environ.pop(MASK)
