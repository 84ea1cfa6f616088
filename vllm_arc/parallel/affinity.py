"""Gives each process one card, through ZE_AFFINITY_MASK.

When a process sees two cards, the driver mirrors its device memory in host RAM. The runtime reads
the mask when it starts, so the mask is set before a worker's process is spawned. An engine in the
user's own process sets it while it starts the runtime.
"""

import contextlib
import logging
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from vllm_arc.device import DeviceError, current_device

logger = logging.getLogger(f"vllm.{__name__}")

MASK = "ZE_AFFINITY_MASK"
_spawning = threading.Lock()
# An engine that is forked under the lock starts workers of its own.
os.register_at_fork(after_in_child=lambda: globals().update(_spawning=threading.Lock()))
_LIST_CARDS = f"from {__name__} import best_first; print('\\n', *best_first())"
_LISTING_SECONDS = 300
# These are set once this process's runtime sees only one card: the cards that it could have used,
# and the one that it has.
_usable: list[str] = []
_own: str | None = None


def _masked() -> list[str]:
    """Returns the entries of the mask, which are none if it is not set."""
    return [entry.strip() for entry in os.environ.get(MASK, "").split(",") if entry.strip()]


@contextlib.contextmanager
def _mask(card: str) -> Iterator[None]:
    before, os.environ[MASK] = os.environ.get(MASK), card
    try:
        yield
    finally:
        os.environ.update({MASK: before}) if before is not None else os.environ.pop(MASK)


def _selector_picks() -> bool:
    """Returns whether ONEAPI_DEVICE_SELECTOR picks devices by number.

    It counts among the cards that a mask leaves, so setting a mask would change its meaning.
    """
    return bool(re.search(r":[\d,]*\d", os.environ.get("ONEAPI_DEVICE_SELECTOR", "")))


def best_first() -> list[str]:
    """Returns the mask numbers of the cards that torch offers without a mask, the best first."""
    device = current_device()
    numbers = device.mask_numbers()
    return [str(numbers[index]) for index in device.in_order_of_preference()]


def _listed_by_a_child() -> list[str]:
    """Runs best_first() in a child process, since it takes a runtime that sees every card.

    A failure gives an empty list. Our own runtime will then fail too, and with a better message.
    """
    try:
        command = [sys.executable, "-c", _LIST_CARDS]
        printed = subprocess.check_output(command, text=True, timeout=_LISTING_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return []
    return printed.splitlines()[-1].split()


def start_on_one_card(position: int | None = None) -> None:
    """Starts this process's runtime on the best card alone, or on the one at `position`.

    `position` comes from --device-ids. The environment is left as it was, so that child processes
    can have any card.
    """
    global _own, _usable
    if current_device().torch_type != "xpu" or torch.xpu.device_count() < 2 or _selector_picks():
        return
    if not torch.xpu.is_initialized() and (cards := _masked() or _listed_by_a_child()):
        card = cards[0]
        if position is not None:
            choices = dict(enumerate(cards)) if _masked() else {int(one): one for one in cards}
            if position not in choices:
                return  # vLLM, or the worker, refuses it
            card = choices[position]
        with _mask(card):
            torch.xpu.init()
        if torch.xpu.device_count() == 1:
            _usable, _own = cards, card
            logger.info("This process sees only GPU %s, so that it takes no host RAM.", card)
            return
    logger.warning(
        "This process sees several GPUs, so the driver may keep a copy of the model in host RAM. "
        "Set %s to one of them before torch uses any.",
        MASK,
    )


def card_number(index: int) -> str:
    """Returns the mask number of the index-th card that this process may use."""
    device = current_device()
    cards = _masked() or _usable or best_first()
    if index < len(cards):
        return cards[index]
    if not device.is_gpu:  # every process shares the one CPU
        return str(index)
    raise ValueError(
        f"These parallel sizes need at least {index + 1} GPUs here, but there are {len(cards)}. "
        f"Lower them, or check {MASK}."
    )


def _card_of(parallel: Any, local_rank: int) -> str:
    assigned = parallel.assigned_physical_gpu_ids
    return str(assigned[local_rank]) if assigned else card_number(local_rank)


def own_index(parallel: Any, local_rank: int) -> int:
    """Returns the index of a worker's card among those that its process sees.

    `parallel` is vLLM's ParallelConfig.
    """
    if len(masked := _masked()) == 1:
        return 0
    card = _card_of(parallel, local_rank)
    if _own == card:
        return 0
    if _own is not None:
        raise ValueError(f"This process uses GPU {_own} already. GPU {card} needs another process.")
    if masked:
        return masked.index(card)
    if not current_device().is_gpu:
        return int(card)
    if int(card) not in (numbers := current_device().mask_numbers()):
        raise DeviceError(
            f"GPU {card} was asked for, but torch sees only {numbers}. It offers one generation "
            f"of GPUs at a time; {MASK} chooses among them all."
        )
    return numbers.index(int(card))


@contextlib.contextmanager
def masking(parallel: Any, local_rank: int, is_worker: bool) -> Iterator[None]:
    """Sets the mask while a process is spawned, so that the process sees only its own card.

    The process is a worker's or an engine's. An engine gets a mask only if it is its own worker.
    """
    if not is_worker and (parallel.world_size > 1 or parallel.use_ray):
        yield
        return
    if _selector_picks():
        if is_worker:
            raise ValueError(
                f"With several cards, choose them by {MASK}, and unset ONEAPI_DEVICE_SELECTOR."
            )
        yield
        return
    with _spawning:
        _card_of(parallel, parallel.local_world_size - 1)  # raises unless every rank has a card
        with _mask(_card_of(parallel, local_rank)):
            yield
