"""Checks and times a link in this process.

Peer access is often advertised where it fails, hangs or delivers wrong bytes. Some faults show only
above a certain size, only in one dtype, or only when collectives follow each other closely.
"""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm_arc import envs
from vllm_arc.device import current_device
from vllm_arc.device.timing import capture_calls, wall_seconds
from vllm_arc.ops import reference
from vllm_arc.ops.staging import Norm
from vllm_arc.parallel.links import Link
from vllm_arc.parallel.segment import Exchange
from vllm_arc.utils.messages import first_line

logger = logging.getLogger(f"vllm.{__name__}")

# After the first, these are 1, 32 and 512 tokens of a model of _WIDTH, and a large prefill.
SIZES = {"4 B": 4, "10 KiB": 10 << 10, "320 KiB": 320 << 10, "5 MiB": 5 << 20, "64 MiB": 64 << 20}
_WIDTH = 5120
DECODE_BYTES, PREFILL_BYTES = SIZES["10 KiB"], SIZES["5 MiB"]
_PERIOD = 65537  # of the values. It is prime, so that no misplaced block looks right
_SHIFT = 8  # values between one round's window on them and the next
_GRAPH_ROUNDS, _REPLAYS = 4, 4

# It is told each step of a check, in words that can follow "it hangs".
Report = Callable[[str], None]


@dataclass(frozen=True)
class Workload:
    """What a group will send."""

    dtype: torch.dtype = torch.bfloat16
    largest: int = max(SIZES.values())  # bytes
    pipeline: bool = False  # whether each rank sends to the next, in place of collectives
    rounds: int = 200  # of a check at a small size; large sizes get fewer

    def sizes(self) -> dict[str, int]:
        """Returns SIZES up to the first that covers the largest message."""
        covering = (size for size in SIZES.values() if size >= self.largest)
        last = next(covering, self.largest)
        return {name: size for name, size in SIZES.items() if size <= last}

    def rounds_at(self, size: int) -> int:
        return max(min(self.rounds, (self.rounds << 16) // size), self.rounds // 25, 2)


class _Traffic:
    """Rounds of collectives on known values, with no wait for the device between them.

    The values are small integers, whose sums are exact in any order. Each round sends other ones
    from the same buffer, so a stale result shows.
    """

    def __init__(self, link: Link, rank: int, workload: Workload, size: int, rounds: int) -> None:
        self._link, self._rank, self._rounds = link, rank, rounds
        where, count = current_device().torch_device, size // workload.dtype.itemsize
        self._values = torch.empty(
            link.size + 1, count + _SHIFT * rounds, dtype=workload.dtype, device=where
        )  # each rank's, and their sums
        self._x = self._values.new_empty(count)
        self._out, self._parts = torch.empty_like(self._x), self._x.new_empty(link.size, count)
        self._trials: dict[str, Callable[[Tensor], Tensor]] = (
            {"a transfer": self._transfer}
            if workload.pipeline
            else {"an all-reduce": self._all_reduce, "an all-gather": self._all_gather}
        )
        if link.normalizes and count % _WIDTH == 0:
            self._trials["an all-reduce with its norm"] = self._with_norm
        # Right results are counted, so that a replay that does nothing fails.
        self._right = torch.zeros(len(self._trials), dtype=torch.int32, device=where)
        self._sending: Any = None
        self.renew(seed=0)

    def renew(self, seed: int) -> None:
        """Draws other values, the same on every rank, and forgets the results so far."""
        ranks, length = self._link.size, self._values.shape[1]
        generator = torch.Generator().manual_seed(seed)
        drawn = torch.randint(
            256 // (ranks + 1), (ranks, min(length, _PERIOD)), generator=generator
        )
        period = torch.cat([drawn, drawn.sum(0, keepdim=True)]).to(self._values)
        self._values.copy_(period.repeat(1, length // _PERIOD + 1)[:, :length])
        self._right.zero_()

    def _all_reduce(self, values: Tensor) -> Tensor:
        self._link.all_reduce(self._out, self._x)
        return self._out == values[-1]

    def _all_gather(self, values: Tensor) -> Tensor:
        self._link.all_gather(self._parts, self._x)
        return self._parts == values[:-1]

    def _with_norm(self, values: Tensor) -> Tensor:
        out, x, total = (t.view(-1, _WIDTH) for t in (self._out, self._x, self._parts[0]))
        self._link.all_reduce_and_norm(Norm(None, 1e-5), out, x, x, total)
        expected = values[-1].view_as(x) + x
        return (total == expected) & ((out - reference.rms_norm(expected, None, 1e-5)).abs() < 0.02)

    def _transfer(self, values: Tensor) -> Tensor:
        if self._rank + 1 < self._link.size:
            self._finish_sending()
            self._sending = self._link.send(self._x, self._rank + 1)
        if self._rank == 0:
            return self._x == values[0]
        self._link.receive(self._out, self._rank - 1)
        return self._out == values[self._rank - 1]

    def _finish_sending(self) -> None:
        if self._sending:
            self._sending.wait()
        self._sending = None

    def run(self) -> Tensor:
        for start in range(0, _SHIFT * self._rounds, _SHIFT):
            values = self._values[:, start : start + len(self._x)]
            self._x.copy_(values[self._rank])
            for right, trial in zip(self._right, self._trials.values(), strict=True):
                right += trial(values).all()
        self._finish_sending()
        return self._right

    def wrong(self) -> str | None:
        """Returns what was wrong in the one run since renew(), if anything was."""
        for name, right in zip(self._trials, self._right.tolist(), strict=True):
            if right != self._rounds:
                return (
                    f"gives wrong values in {name} {self._rounds - right} of {self._rounds} times"
                )
        return None


def wrong_results(link: Link, rank: int, workload: Workload, report: Report) -> str | None:
    """Returns the first wrong result at any size. A rank that has found one goes on all the same,
    so that the others do not wait for it."""
    found = []
    for name, size in workload.sizes().items():
        report(f"at {name}")
        (traffic := _Traffic(link, rank, workload, size, workload.rounds_at(size))).run()
        if wrong := traffic.wrong():
            found.append(f"{wrong} at {name}")
    return next(iter(found), None)


def wrong_replays(link: Link, rank: int, workload: Workload, report: Report) -> str | None:
    """Does the same in graphs. Eager rounds run between the replays, which may spoil them."""
    found = []
    for name, size in workload.sizes().items():
        if size > PREFILL_BYTES:
            break
        report(f"in a graph at {name}")
        traffic = _Traffic(link, rank, workload, size, _GRAPH_ROUNDS)
        with current_device().capturing() as new_graph:
            traffic.run()
            (graph := new_graph(False)).capture(traffic.run)
        for seed in range(2 * _REPLAYS):
            traffic.renew(1 + seed)
            traffic.run() if seed % 3 == 2 else graph.replay()
            if wrong := traffic.wrong():
                found.append(f"{wrong} {'after' if seed % 3 == 2 else 'in'} a graph at {name}")
    return next(iter(found), None)


def seconds_of(link: Link, dtype: torch.dtype, size: int, in_a_graph: bool = False) -> float:
    """Returns how long an all-reduce takes among other work. Every rank must call it."""
    device = current_device()
    x = torch.zeros(size // dtype.itemsize, dtype=dtype, device=device.torch_device)
    out = torch.empty_like(x)
    calls = [lambda: link.all_reduce(out, x.neg_())] * (16 if size < PREFILL_BYTES else 2)

    def run() -> None:
        for call in calls:
            call()

    if in_a_graph:
        with device.capturing() as new_graph:
            run()
            capture_calls(graph := new_graph(False), calls)
    return min(wall_seconds(graph.replay if in_a_graph else run) for _ in range(5)) / len(calls)


def fault_of(link: Link, rank: int, workload: Workload | None = None) -> str | None:
    """Returns how the link fails on this rank, or None if it works at every size.

    A hung call cannot be interrupted, so the check runs in a thread and a stream of its own.
    """
    device, fault = current_device(), ["hangs"]

    def report(step: str) -> None:
        fault[:] = [f"hangs {step}"]

    def attempt() -> None:
        try:
            with device.on_a_side_stream():
                fault[:] = filter(None, [wrong_results(link, rank, workload or Workload(), report)])
        except Exception as error:  # backends raise many kinds
            link.interrupt()
            fault[:] = [f"{fault[0].replace('hangs', 'fails')}: {first_line(error)}"]

    thread = threading.Thread(target=attempt, name="vllm-arc link check", daemon=True)
    thread.start()
    thread.join(envs.rank_timeout())
    return next(iter(fault), None)


def by_rank(faults: list[str | None]) -> str:
    """Returns the ranks' faults as one phrase, which is empty if there are none."""
    if faults[0] and len(set(faults)) == 1:
        return f"it {faults[0]}"
    return "; ".join(f"on its rank {rank} it {fault}" for rank, fault in enumerate(faults) if fault)


def choose(
    rank: int,
    peer: Callable[[], Link] | None,
    staged: Callable[[], Link],
    exchange: Exchange,
    workload: Workload | None = None,
) -> Link:
    """Returns the link that `peer` opens if it passes on every rank, and otherwise `staged`'s.

    `exchange(step, value)` returns every rank's value, so all ranks choose alike. A link that hangs
    would also hang whatever followed it on the card, so that is an error. Try it in trial.py first.
    """
    if peer is not None:
        link: Any = None
        try:
            link, own = peer(), None
        except (RuntimeError, ValueError, OSError, AssertionError) as error:
            own = f"cannot be opened: {first_line(error)}"
        if not any(faults := exchange("the opening of a link", own)):
            faults = exchange("the check of a link", fault_of(link, rank, workload))
        if not any(faults):
            return link
        if any(fault and fault.startswith("hangs") for fault in faults):
            raise RuntimeError(
                f"The cards cannot exchange tensors by {link.name} any more: {by_rank(faults)}. "
                "Start again, which tries every link anew."
            )
        logger.warning(
            "The link that has passed its trial is not usable now: %s. Changing to plain host "
            "staging, which is right but slower.",
            by_rank(faults),
        )
        if link is not None:  # this may hang
            threading.Thread(target=link.abandon, daemon=True).start()
    link = staged()
    if any(faults := exchange("the check of host staging", fault_of(link, rank, workload))):
        raise RuntimeError(
            f"The cards cannot exchange tensors, not even by {link.name}: {by_rank(faults)}."
        )
    return link
