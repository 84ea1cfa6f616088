"""Chooses a group's link by trying it.

Peer access is often advertised where it fails, hangs or delivers wrong bytes, and some faults show
only above a certain size.
"""

import logging
import threading
from collections.abc import Callable
from typing import Any

import torch

from vllm_arc import envs
from vllm_arc.device import current_device
from vllm_arc.parallel.links import Link

logger = logging.getLogger(f"vllm.{__name__}")

SIZES = {"4 B": 4, "1 MiB": 1 << 20, "64 MiB": 64 << 20}


def _wrong_collective(link: Link, rank: int, size: int) -> str | None:
    """Returns the name of a collective that gives a wrong result on `size` bytes, if one does.

    The values are integers, so their sums are exact. Each rank and each element has its own.
    """
    where = current_device().torch_device
    places = torch.arange(size // 4, dtype=torch.int32)
    own = (places + (rank << 24)).to(where)
    link.all_reduce(total := torch.full_like(own, -1), own)
    link.all_gather(parts := own.new_full((link.size, len(own)), -1), own)
    if not torch.equal(total.cpu(), link.size * places + (sum(range(link.size)) << 24)):
        return "all-reduce"
    right = all(torch.equal(part.cpu(), places + (other << 24)) for other, part in enumerate(parts))
    return None if right else "all-gather"


def fault_of(link: Link, rank: int) -> str | None:
    """Returns how the link fails on this rank, or None if it works at every size.

    A hung call cannot be interrupted, so the check runs in a thread and a stream of its own.
    """
    device, wrong, state = current_device(), [], ["hangs"]

    def attempt() -> None:
        try:
            with device.on_a_side_stream():
                # A rank that has found a fault goes on, so that the others do not wait for it.
                for name, size in SIZES.items():
                    state[:] = [f"hangs at {name}"]
                    if collective := _wrong_collective(link, rank, size):
                        wrong.append(f"gives wrong bytes in an {collective} of {name}")
            state.clear()
        except Exception as error:  # backends raise many kinds
            state[:] = [f"{state[0].replace('hangs', 'fails')}: {str(error).partition(chr(10))[0]}"]

    thread = threading.Thread(target=attempt, name="vllm-arc link check", daemon=True)
    thread.start()
    thread.join(envs.rank_timeout())
    return next(iter([*wrong, *state]), None)


def choose(
    rank: int,
    peer: Callable[[], Link],
    staged: Callable[[], Link],
    exchange: Callable[[str, Any], list[Any]],
) -> Link:
    """Returns the peer link if it passes on every rank, and otherwise the host-staged one.

    `peer` and `staged` open those links. `exchange(step, value)` returns every rank's value, so all
    ranks choose alike.
    """

    def faults(step: str, own: str | None) -> str:
        found = [(other, fault) for other, fault in enumerate(exchange(step, own)) if fault]
        return "; ".join(f"on its rank {other} it {fault}" for other, fault in found)

    if envs.collectives() == "auto":
        link: Any = None
        try:
            own = fault_of(link := peer(), rank)
        except (RuntimeError, ValueError, AssertionError) as error:
            own = f"cannot be opened: {error}"
        if not (found := faults("the check of the peer path", own)):
            return link
        logger.warning(
            "The peer path between this group's cards is not usable: %s. Changing to host staging, "
            "which is right but slower. VLLM_ARC_COLLECTIVES=host skips this attempt.",
            found,
        )
        if link is not None:  # this may hang too
            threading.Thread(target=link.abandon, daemon=True).start()
    link = staged()
    if found := faults("the check of host staging", fault_of(link, rank)):
        raise RuntimeError(f"The cards cannot exchange tensors, not even by {link.name}: {found}.")
    return link
