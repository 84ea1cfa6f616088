"""Host staging by our own kernels, which write and read pinned shared memory directly.

A collective is two launches, with a wait for the other ranks between them. In an eager step the
host does that waiting, which may take any time. In a graph the card does, and must give up before
Linux takes it for hung. So a rank queues a piece of a graph only once the others are about to queue
theirs, and the cards then differ only by how fast they compute the same thing.
"""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from vllm_arc.device import current_device, graphs
from vllm_arc.device.timing import wall_seconds
from vllm_arc.ops.staging import SUMMED_DTYPES, Norm, Slots
from vllm_arc.parallel.links import SegmentLink
from vllm_arc.parallel.segment import CARD, HOST, SLOT_BYTES, Exchange

_CALIBRATION_SECONDS = 2e-3
# After so long without a graph, a card may have much other work queued, or be asleep.
_PAUSE_SECONDS = 0.1


class StagingKernels(SegmentLink):
    """See csrc/staging/slots.hpp for the protocol between the cards."""

    name = "host staging by kernels"
    normalizes = True

    def __init__(self, rank: int, size: int, exchange: Exchange, uneven: bool = False) -> None:
        """With `uneven`, the ranks' work differs, so a rank finishes its own before each piece."""
        super().__init__(rank, size, exchange)
        self._device, self._uneven, self._last_piece = current_device(), uneven, 0.0
        mapped = self._device.map_host_memory(self._segment.memory)
        lines, data = self._segment.card_lines(mapped), self._segment.slots(mapped)
        self._slots = Slots(lines[:size], data, rank)
        self._polls = self._polls_within(self._device.longest_spin, lines[size:], data)

    def _polls_within(self, seconds: float, spare_lines: Tensor, data: Tensor) -> int:
        """Times a wait for a flag that is never raised, since kernels have no portable clock."""
        alone = Slots(spare_lines[2 * self._rank :][:2], data, 0)
        nothing = data[0, 0, :0]

        def spin(polls: int) -> float:
            alone.state.zero_()
            return wall_seconds(partial(alone.publish, nothing, polls))

        polls = 256
        while (taken := min(spin(polls) for _ in range(3))) < _CALIBRATION_SECONDS:
            if polls > 1 << 32:
                raise RuntimeError("The card does not wait for a flag.")
            polls *= 4
        return int(polls * seconds / taken)

    def _meet(self, rounds: int) -> None:
        """Returns when all ranks are about to queue their next round. This one queues `rounds`."""
        self._segment.raise_if_given_up()
        if self._uneven or time.monotonic() - self._last_piece > _PAUSE_SECONDS:
            self._device.synchronize_stream()
        # Only the first round is awaited, because another rank may be in an eager step.
        first, self._round = self._round + 1, self._round + rounds
        self._segment.post(self._round)
        self._segment.wait(HOST, first)
        self._last_piece = time.monotonic()

    def _publish(self, x: Tensor) -> None:
        """Starts a round, and sees to it that the next launch finds every rank's part."""
        if graphs.is_capturing():
            graphs.announce(self._meet)
            return self._slots.publish(x, self._polls)
        self._round += 1
        self._slots.publish(x)
        self._segment.post(self._round)
        # A runtime may hold launches back until their stream is awaited.
        self._segment.wait(CARD, self._round, self._device.synchronize_stream)

    def _in_rounds(self, x: Tensor, *others: Tensor | None) -> Iterator[tuple[Any, ...]]:
        """Publishes `x` in parts that fill a slot, and yields each with the same part of `others`.

        The parts are whole rows where those fit, whether or not a norm follows, so that the rounds
        do not depend on what a rank has fused.
        """
        if x.nbytes <= SLOT_BYTES:
            if x.numel():
                self._publish(x)
                yield x, *others
            return
        width = x.shape[-1] if x.shape[-1] * x.element_size() <= SLOT_BYTES else 1
        rows = SLOT_BYTES // (width * x.element_size())
        for first in range(0, x.numel() // width, rows):
            parts = [t if t is None else t.view(-1, width)[first:][:rows] for t in (x, *others)]
            self._publish(parts[0])  # type: ignore[arg-type]
            yield tuple(parts)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        rows = out.view(self.size, x.numel())
        for (part,) in self._in_rounds(x):
            self._slots.gather(rows, part)
            rows = rows[:, part.numel() :]

    def all_reduce(self, out: Tensor, x: Tensor) -> None:
        if x.dtype not in SUMMED_DTYPES:
            return super().all_reduce(out, x)
        for part, sums in self._in_rounds(x, out):
            self._slots.sum(sums, part)

    def all_reduce_and_norm(
        self, norm: Norm, out: Tensor, x: Tensor, residual: Tensor | None, total: Tensor | None
    ) -> None:
        for part, normed, added, sums in self._in_rounds(x, out, residual, total):
            self._slots.sum(normed, part, norm, added, sums)

    def raise_if_failed(self) -> None:
        self._segment.raise_if_given_up()

    def reset(self) -> None:
        super().reset()
        self._slots.state.zero_()
        self._device.synchronize_stream()
