"""The ways in which a group's ranks can exchange tensors."""

import contextlib
import mmap
import os
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

_SLOT_BYTES = 4 << 20
_LINE_BYTES = 64  # each rank's counter has a cache line to itself
_SPINS = 2000


class Link(ABC):
    """A transport for the collectives of a group of `size` ranks."""

    name: str
    size: int

    @abstractmethod
    def all_gather(self, out: Tensor, x: Tensor) -> None:
        """Fills `out` [size, *x.shape] with every rank's `x`. Both must be contiguous."""

    def all_reduce(self, out: Tensor, x: Tensor) -> None:
        """Fills `out` with the sum of every rank's `x`.

        Every rank adds the same numbers in the same order, so all get the same bits.
        """
        self.all_gather(parts := x.new_empty((self.size, *x.shape)), x)
        torch.sum(parts, 0, dtype=out.dtype, out=out)

    def abandon(self) -> None:  # noqa: B027
        """Ends calls that are stuck, where that is possible."""


class Peer(Link):
    """Exchanges tensors from device to device, through a torch.distributed backend."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.size, self.name = group, group.size(), dist.get_backend(group)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        dist.all_gather_single(out.view(-1), x.view(-1), self.group)

    def all_reduce(self, out: Tensor, x: Tensor) -> None:
        dist.all_reduce(out.copy_(x), group=self.group)

    def abandon(self) -> None:
        with contextlib.suppress(RuntimeError):
            self.group.abort()


class OverNetwork(Link):
    """Copies tensors to the host, and exchanges them through gloo."""

    name = "host staging through gloo"

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._gloo, self.size = Peer(group), group.size()

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        self._gloo.all_gather(staged := torch.empty_like(out, device="cpu"), x.cpu())
        out.copy_(staged)


class SharedMemory(Link):
    """Exchanges tensors through shared host memory, between the ranks of one machine.

    In each round, a rank writes its slot and then raises its counter; x86 keeps those stores in
    order. Rounds alternate between two sets of slots. A rank that has seen all counters at n knows
    that all ranks have read round n - 1, so round n + 1 may overwrite those slots.
    """

    name = "host staging through shared memory"

    def __init__(self, rank: int, size: int, exchange: Callable[[str, Any], list[Any]]) -> None:
        """`exchange(step, value)` returns every rank's value."""
        self.size, self._rank, self._round = size, rank, 0
        header = size * _LINE_BYTES
        length = header + 2 * size * _SLOT_BYTES
        with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="vllm-arc-") as own:
            if rank == 0:  # so that a full /dev/shm is an error here, and not a crash later
                os.posix_fallocate(own.fileno(), 0, length)
            with Path(exchange("shared memory", own.name)[0]).open("r+b") as first:
                memory = mmap.mmap(first.fileno(), length)
            exchange("its mapping", None)
        self._counters = np.frombuffer(memory, np.int64, header // 8)[:: _LINE_BYTES // 8]
        self._slots = torch.frombuffer(memory, dtype=torch.uint8, offset=header).view(2, size, -1)

    def _await_round(self) -> None:
        spins = 0
        while self._counters.min() < self._round:
            spins += 1
            os.sched_yield() if spins < _SPINS else time.sleep(1e-4)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        source, target = x.view(-1).view(torch.uint8), out.view(self.size, -1).view(torch.uint8)
        for part, parts in zip(
            source.split(_SLOT_BYTES), target.split(_SLOT_BYTES, 1), strict=True
        ):
            self._round += 1
            slots = self._slots[self._round % 2, :, : len(part)]
            slots[self._rank].copy_(part)
            self._counters[self._rank] = self._round
            self._await_round()
            for rank, row in enumerate(parts):
                row.copy_(part if rank == self._rank else slots[rank])
