"""The shared memory through which the ranks of one machine stage their tensors."""

import fcntl
import mmap
import os
import tempfile
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# exchange(step, value) returns every rank's value.
Exchange = Callable[[str, Any], list[Any]]

SLOT_BYTES = 4 << 20
_HEADER_BYTES = 1 << 16
_LINE_WORDS = 16  # each writer has a cache line to itself
_YIELD_SECONDS, _NAP_SECONDS = 2e-3, 1e-3
# The lines that a rank's card writes, and those that its process writes. A line starts with a count
# of rounds, which wraps around, and with whether the writer has given up.
CARD, HOST = 0, 1


def _reserve(file: int, length: int) -> str | None:
    """Returns why the file cannot be that long. A full /dev/shm would otherwise crash us later."""
    try:
        os.posix_fallocate(file, 0, length)
    except OSError as error:
        return (
            f"/dev/shm has no room for {length >> 20} MiB ({error.strerror}). In a container, "
            "raise --shm-size."
        )
    return None


class Segment:
    """Two sets of slots, with one slot for each rank, and each rank's counts of rounds."""

    def __init__(self, rank: int, size: int, exchange: Exchange) -> None:
        """Every rank of the group must make one."""
        self.rank, self.size = rank, size
        length = _HEADER_BYTES + 2 * size * SLOT_BYTES
        with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="vllm-arc-") as own:
            # Linux drops this lock when the process ends, which tells the others.
            fcntl.flock(own, fcntl.LOCK_EX)
            weakref.finalize(self, os.close, os.dup(own.fileno()))
            problem = _reserve(own.fileno(), length) if rank == 0 else None
            names, problems = zip(*exchange("shared memory", [own.name, problem]), strict=True)
            if problems[0]:
                raise RuntimeError(problems[0])
            self._files = [os.open(name, os.O_RDWR) for name in names]
            for file in self._files:
                weakref.finalize(self, os.close, file)
            mapping = mmap.mmap(self._files[0], length)
            exchange("its mapping", None)
        self.memory = torch.frombuffer(mapping, dtype=torch.uint8)
        self._words = memoryview(mapping).cast("I")

    def slots(self, memory: Tensor) -> Tensor:
        """Returns uint8 [2, size, SLOT_BYTES] of `memory`, which is ours or a card's view of it."""
        return memory[_HEADER_BYTES:].view(2, self.size, SLOT_BYTES)

    def card_lines(self, memory: Tensor) -> Tensor:
        """Returns the cards' lines in `memory`, as int32 [3 * size, words], spare ones last."""
        lines = memory[:_HEADER_BYTES].view(torch.int32).view(-1, 2, _LINE_WORDS)
        return lines[: 3 * self.size, CARD]

    def _line(self, writer: int, rank: int) -> int:
        return (2 * rank + writer) * _LINE_WORDS

    def post(self, rounds: int) -> None:
        """Sets this process's count. x86 keeps the store after those to a slot."""
        self._words[self._line(HOST, self.rank)] = rounds % 2**32

    def give_up(self) -> None:
        """Ends the other ranks' waits with an error."""
        self._words[self._line(HOST, self.rank) + 1] = 1

    def reset(self) -> None:
        """Zeroes this rank's lines. No rank may be using the segment."""
        for writer in (CARD, HOST):
            line = self._line(writer, self.rank)
            self._words[line] = self._words[line + 1] = 0

    def has_reached(self, writer: int, rank: int, rounds: int) -> bool:
        return (self._words[self._line(writer, rank)] - rounds) % 2**32 < 2**31

    def raise_if_given_up(self) -> None:
        for rank in range(self.size):
            if self._words[self._line(CARD, rank) + 1]:
                raise RuntimeError(
                    f"The card of the group's rank {rank} waited in vain for another card. Unless "
                    "a rank has died, set VLLM_ARC_COLLECTIVE_GRAPHS=off, so that no card waits."
                )
            if self._words[self._line(HOST, rank) + 1]:
                raise RuntimeError(f"The group's rank {rank} has given up a collective.")

    def _has_ended(self, rank: int) -> bool:
        try:
            fcntl.flock(self._files[rank], fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def wait(self, writer: int, rounds: int, when_slow: Callable[[], None] | None = None) -> None:
        """Returns once that writer's count has reached `rounds` on all other ranks.

        It raises if a rank ends or gives up. `when_slow` is called once if the wait is not short.
        """
        start = time.monotonic()
        for rank in range(self.size):
            while rank != self.rank and not self.has_reached(writer, rank, rounds):
                if (waited := time.monotonic() - start) < _YIELD_SECONDS:
                    os.sched_yield()
                    continue
                if when_slow:
                    when_slow()
                    when_slow = None
                self.raise_if_given_up()
                if self._has_ended(rank) and not self.has_reached(writer, rank, rounds):
                    raise RuntimeError(f"The group's rank {rank} has ended.")
                time.sleep(min(waited / 20, _NAP_SECONDS))
